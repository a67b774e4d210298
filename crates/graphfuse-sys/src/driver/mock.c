/* A driver with a few entry points. The test defines VERSION, and INIT, the status of cuInit. */
#include <stddef.h>

int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return flags ? 1 : INIT; }

int cuGetErrorName(int code, const char **name) {
    *name = code == 2 ? "MOCK_FULL" : NULL;
    return !*name;
}

int cuGetErrorString(int code, const char **text) {
    *text = code == 2 ? "the mock is full" : NULL;
    return !*text;
}

/* The real driver too exports the old 32-bit form under the bare name. */
int cuMemAlloc(void) { return 999; }

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    *address = 0x7000000000 + bytes;
    return bytes > 4096 ? 2 : 0;
}

int cuStreamQuery(void *stream) { return stream ? 600 : 12345; }
