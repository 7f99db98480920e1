/* computenetwork.dll and, with -DVMCOMPUTE, vmcompute.dll: each export forwards to server.py.
 * Strings come from CoTaskMemAlloc, and a malloc spy reports each one that the caller frees. */
#include <winsock2.h>
#include <objbase.h>
#include <stdarg.h>
#include <stdlib.h>

#define EXPORT __declspec(dllexport) HRESULT WINAPI

typedef HRESULT (*Forward)(const char *, HANDLE *, PWSTR *, PWSTR *, const char *, ...);

#ifdef VMCOMPUTE

/* A process can have only one malloc spy, so the other DLL does the work. */
#define FORWARD ((Forward)(void *)GetProcAddress(LoadLibraryA("computenetwork"), "forward"))

EXPORT HNSCall(PCWSTR method, PCWSTR path, PCWSTR body, PWSTR *response) {
    return FORWARD(__func__, NULL, response, NULL, "sss", method, path, body);
}
EXPORT HcsOpenComputeSystem(PCWSTR id, HANDLE *out, PWSTR *result) {
    return FORWARD(__func__, out, NULL, result, "s", id);
}
EXPORT HcsModifyComputeSystem(HANDLE system, PCWSTR request, PWSTR *result) {
    return FORWARD(__func__, NULL, NULL, result, "hs", system, request);
}
EXPORT HcsCloseComputeSystem(HANDLE system) {
    return FORWARD(__func__, NULL, NULL, NULL, "h", system);
}

#else

enum { MOST_STRINGS = 4096 };

static SOCKET server = INVALID_SOCKET;
static SRWLOCK server_lock = SRWLOCK_INIT;
static void *strings[MOST_STRINGS];

static void put(char kind, const void *data, int length) {
    send(server, &kind, 1, 0);
    send(server, (char *)&length, 4, 0);
    if (length) send(server, data, length, 0);
}

static void get(void *data, int length) {
    for (int done = 0, got; done < length; done += got)
        if ((got = recv(server, (char *)data + done, length - done, 0)) <= 0) ExitProcess(97);
}

typedef struct { int length; char *data; } Received;

static Received get_string(void) {
    Received string = {0};
    get(&string.length, 4);
    if (string.length >= 0) get(string.data = malloc(string.length), string.length);
    return string;
}

/* Not under server_lock: on_free takes that while COM holds the allocator's own. */
static void hand_out(Received string, PWSTR *out) {
    int slot = 0;
    if (out) *out = NULL;
    if (string.length < 0) return;
    memcpy(*out = CoTaskMemAlloc(string.length), string.data, string.length);
    free(string.data);
    while (InterlockedCompareExchangePointer(&strings[slot], *out, NULL))
        if (++slot == MOST_STRINGS) ExitProcess(98);
}

static void dial(void);

__declspec(dllexport) HRESULT forward(
    const char *name, HANDLE *handle, PWSTR *text, PWSTR *error, const char *kinds, ...) {
    HRESULT result;
    HANDLE opened;
    va_list args;
    AcquireSRWLockExclusive(&server_lock);
    if (server == INVALID_SOCKET) dial();
    put('n', name, strlen(name));
    va_start(args, kinds);
    for (; *kinds; kinds++) {
        void *arg = va_arg(args, void *);
        if (*kinds == 's') put('s', arg, 2 * wcslen(arg));
        if (*kinds == 'g') put('g', arg, sizeof(GUID));
        if (*kinds == 'h') put('h', &arg, sizeof arg);
    }
    va_end(args);
    send(server, "", 1, 0);
    get(&result, sizeof result);
    get(&opened, sizeof opened);
    if (handle) *handle = opened;
    Received reply = get_string(), record = get_string();
    ReleaseSRWLockExclusive(&server_lock);
    hand_out(reply, text);
    hand_out(record, error);
    return result;
}

static void *WINAPI on_free(IMallocSpy *spy, void *block, BOOL spied) {
    for (int slot = 0; block && slot < MOST_STRINGS; slot++)
        if (InterlockedCompareExchangePointer(&strings[slot], NULL, block) == block) {
            forward("Freed", NULL, NULL, NULL, "");
            break;
        }
    return block;
}

/* The spy's other methods change nothing, and most just return their first argument.
 * The x64 calling convention lets one function stand for several signatures. */
static void *WINAPI first(IMallocSpy *spy, void *value) { return value; }
static SIZE_T WINAPI on_realloc(IMallocSpy *spy, void *block, SIZE_T size, void **out, BOOL spied) {
    *out = block;
    return size;
}
static int WINAPI on_did_alloc(IMallocSpy *spy, void *block, BOOL spied, int actual) {
    return actual;
}
static HRESULT WINAPI query(IMallocSpy *spy, REFIID iid, void **out) {
    *out = spy;
    return S_OK;
}

#define FIRST (void *)first
static IMallocSpyVtbl spy_methods = {
    query, FIRST, FIRST, FIRST, FIRST, on_free, FIRST, on_realloc,
    FIRST, FIRST, FIRST, FIRST, on_did_alloc, FIRST, FIRST,
};
static IMallocSpy spy = {&spy_methods};

static void dial(void) {
    WSADATA winsock;
    BOOL on = TRUE;
    struct sockaddr_in address = {.sin_family = AF_INET};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address.sin_port = htons(PORT);
    WSAStartup(MAKEWORD(2, 2), &winsock);
    server = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(server, IPPROTO_TCP, TCP_NODELAY, (char *)&on, sizeof on);
    if (connect(server, (struct sockaddr *)&address, sizeof address)) ExitProcess(96);
    if (FAILED(CoRegisterMallocSpy(&spy))) ExitProcess(95);
}

#define EXPORTS(X) \
    EXPORT HcnEnumerate##X##s(PCWSTR query, PWSTR *ids, PWSTR *error) { \
        return forward(__func__, NULL, ids, error, "s", query); \
    } \
    EXPORT HcnOpen##X(const GUID *id, HANDLE *out, PWSTR *error) { \
        return forward(__func__, out, NULL, error, "g", id); \
    } \
    EXPORT HcnModify##X(HANDLE handle, PCWSTR request, PWSTR *error) { \
        return forward(__func__, NULL, NULL, error, "hs", handle, request); \
    } \
    EXPORT HcnQuery##X##Properties(HANDLE handle, PCWSTR query, PWSTR *out, PWSTR *error) { \
        return forward(__func__, NULL, out, error, "hs", handle, query); \
    } \
    EXPORT HcnDelete##X(const GUID *id, PWSTR *error) { \
        return forward(__func__, NULL, NULL, error, "g", id); \
    } \
    EXPORT HcnClose##X(HANDLE handle) { return forward(__func__, NULL, NULL, NULL, "h", handle); }

EXPORTS(Network)
EXPORTS(Endpoint)
EXPORTS(Namespace)
EXPORTS(LoadBalancer)

EXPORT HcnCreateNetwork(const GUID *id, PCWSTR settings, HANDLE *out, PWSTR *error) {
    return forward(__func__, out, NULL, error, "gs", id, settings);
}
EXPORT HcnCreateNamespace(const GUID *id, PCWSTR settings, HANDLE *out, PWSTR *error) {
    return forward(__func__, out, NULL, error, "gs", id, settings);
}
EXPORT HcnCreateLoadBalancer(const GUID *id, PCWSTR settings, HANDLE *out, PWSTR *error) {
    return forward(__func__, out, NULL, error, "gs", id, settings);
}
EXPORT HcnCreateEndpoint(HANDLE network, const GUID *id, PCWSTR settings, HANDLE *out, PWSTR *error) {
    return forward(__func__, out, NULL, error, "hgs", network, id, settings);
}

#endif
