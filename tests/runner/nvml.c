/* A stand-in for libnvidia-ml.so.1, with three GPUs. The files in $GPUS say what they do, and may change at any time:
 *   N      "PERCENT PID MIB" for GPU N. A percent of -1 is not supported, and -2 means that the GPU is lost.
 *   xid    "N XID", which is reported once.
 *   fail   "hang" or "crash", as soon as the library is started.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef struct { int index, is_registered; } Device;
typedef struct { unsigned pid; u64 bytes; unsigned instances[2]; } Process;
typedef struct { Device *device; u64 type, data; unsigned instances[2]; } Event;
typedef struct { int percent, pid, mib; } State;
static Device devices[] = {{0}, {1}, {2}};

static char *path_of(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("GPUS"), name);
    return path;
}

static char *text_of(const char *name) {
    static char text[64];
    FILE *file = fopen(path_of(name), "r");
    if (!file || !fgets(text, sizeof text, file)) text[0] = 0;
    if (file) fclose(file);
    return text;
}

static State state_of(Device *device) {
    State state = {0};
    sscanf(text_of((char[]){'0' + device->index, 0}), "%d %d %d", &state.percent, &state.pid, &state.mib);
    return state;
}

int nvmlInitWithFlags(unsigned flags) {
    char how = text_of("fail")[0];
    fclose(fopen(path_of("started"), "w"));
    if (how == 'c') abort();
    if (how == 'h') sleep(1000);
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { *device = &devices[index]; return OK; }
int nvmlDeviceGetName(Device *device, char *name, unsigned size) { strcpy(name, "Stand-in"); return OK; }
int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) { sprintf(uuid, "GPU-%dabc-def", device->index); return OK; }
int nvmlEventSetCreate(void **set) { *set = devices; return OK; }
int nvmlDeviceRegisterEvents(Device *device, u64 types, void *set) { device->is_registered = types & 8; return OK; }

int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) {
    int percent = rates[0] = state_of(device).percent;
    return percent == -1 ? NOT_SUPPORTED : percent == -2 ? LOST : OK;
}

int nvmlDeviceGetMemoryInfo(Device *device, u64 memory[3]) {
    memory[0] = 80ULL << 30;
    memory[2] = (u64)state_of(device).mib << 20;
    memory[1] = memory[0] - memory[2];
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    State state = state_of(device);
    unsigned room = *count;
    *count = state.pid != 0;
    if (room < *count) return TOO_SMALL;
    if (*count) processes[0] = (Process){state.pid, (u64)state.mib << 20};
    return OK;
}

int nvmlEventSetWait_v2(void *set, Event *event, unsigned timeout_ms) {
    int index, xid;
    if (sscanf(text_of("xid"), "%d %d", &index, &xid) != 2 || !devices[index].is_registered) return TIMEOUT;
    unlink(path_of("xid"));
    *event = (Event){&devices[index], 8, xid};
    return OK;
}
