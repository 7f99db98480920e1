/* netsh.exe, which under Wine does nothing: this one notes its command line. */
#include <stdio.h>
#include <windows.h>

int main(void) {
    FILE *log = fopen("C:\\netsh.log", "a");
    return !log || fprintf(log, "%s\n", GetCommandLineA()) < 0;
}
