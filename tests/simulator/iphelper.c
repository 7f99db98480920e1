/* iphelper_stand_in.dll: Wine's IP Helper for reading, and server.py for the calls that Wine lacks
 * and for adapters' names, which Linux limits. It reads rows through mingw's own declarations. */
#include <winsock2.h>
#include <ws2tcpip.h>
#include <iphlpapi.h>
#include <objbase.h>
#include <stdio.h>

typedef HRESULT (*Forward)(const char *, HANDLE *, PWSTR *, PWSTR *, const char *, ...);

#define FROM(dll, name) (void *)GetProcAddress(LoadLibraryA(dll), name)
#define FORWARD ((Forward)FROM("computenetwork", "forward"))
#define INDEX(row) (void *)(ULONG_PTR)(row)

/* The declarations above take these functions' real names; iphelper.def gives them back. */
ULONG WINAPI adapters(ULONG family, ULONG flags, void *none, IP_ADAPTER_ADDRESSES *list, ULONG *size) {
    static _Thread_local WCHAR names[256][128];
    __typeof__(GetAdaptersAddresses) *real = FROM("iphlpapi", "GetAdaptersAddresses");
    ULONG status = real(family, flags, none, list, size);
    for (int n = 0; !status && list && n < 256; list = list->Next, n++) {
        PWSTR name = NULL;
        if (list->FirstUnicastAddress) FORWARD("AdapterName", NULL, &name, NULL, "h", INDEX(list->IfIndex));
        if (name) list->FriendlyName = wcscpy(names[n], name);
        CoTaskMemFree(name);
    }
    return status;
}

void WINAPI initialize_route(MIB_IPFORWARD_ROW2 *row) { memset(row, 0, sizeof *row); }

static const void *address_in(const SOCKADDR_INET *socket) {
    return socket->si_family == AF_INET ? (void *)&socket->Ipv4.sin_addr : &socket->Ipv6.sin6_addr;
}

static DWORD route(const char *function, const MIB_IPFORWARD_ROW2 *row) {
    WCHAR prefix[64], next_hop[64];
    const IP_ADDRESS_PREFIX *to = &row->DestinationPrefix;
    if (!InetNtopW(to->Prefix.si_family, (void *)address_in(&to->Prefix), prefix, 64) ||
        !InetNtopW(row->NextHop.si_family, (void *)address_in(&row->NextHop), next_hop, 64))
        return ERROR_INVALID_PARAMETER;
    return FORWARD(function, NULL, NULL, NULL, "hshsh", INDEX(row->InterfaceIndex), prefix,
                   INDEX(to->PrefixLength), next_hop, INDEX(row->Metric));
}

DWORD WINAPI create_route(MIB_IPFORWARD_ROW2 *row) { return route("CreateIpForwardEntry2", row); }
DWORD WINAPI delete_route(MIB_IPFORWARD_ROW2 *row) { return route("DeleteIpForwardEntry2", row); }

DWORD WINAPI get_interface(MIB_IPINTERFACE_ROW *row) {
    HANDLE forwards;
    FORWARD("GetIpInterfaceEntry", &forwards, NULL, NULL, "h", INDEX(row->InterfaceIndex));
    row->ForwardingEnabled = forwards != NULL;
    row->SitePrefixLength = 64;
    return row->Family == AF_INET ? 0 : ERROR_INVALID_PARAMETER;
}

DWORD WINAPI set_interface(MIB_IPINTERFACE_ROW *row) {
    if (row->SitePrefixLength) return ERROR_INVALID_PARAMETER;
    return FORWARD("SetIpInterfaceEntry", NULL, NULL, NULL, "hhh", INDEX(row->InterfaceIndex),
                   INDEX(row->ForwardingEnabled), INDEX(row->NlMtu));
}
