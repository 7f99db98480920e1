/* Stands in for kube-proxy.exe: prints the file that --config= names, and stays. */
#include <stdio.h>
#include <string.h>
#include <windows.h>

int main(int count, char **words) {
    FILE *config = count == 2 ? fopen(words[1] + strlen("--config="), "r") : NULL;
    if (!config) return 1;
    for (int each; (each = fgetc(config)) != EOF;) putchar(each);
    fclose(config);
    fflush(stdout);
    Sleep(600000);
    return 0;
}
