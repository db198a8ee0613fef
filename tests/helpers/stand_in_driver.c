// A Vulkan driver that forwards to another, until it is told to lose the device or to run out of memory.
// A lost device drops its work, so a program that misses the loss reads a stale result.
//
// It needs no Vulkan headers: each function that it replaces takes up to six integers or pointers, and gives a VkResult.

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

// The order is that of FAULTS in stand_in.py.
enum Fault {
    NONE,
    LOST_BEFORE_SUBMISSION,  // The submission reports it.
    LOST_DURING_SUBMISSION,  // Submissions are accepted and dropped, and only queries report it.
    LOST_AFTER_SUBMISSION,   // The work is done, and everything after it reports the loss.
    LOST_IN_QUERY,
    LOST_ANYWHERE,           // In any call that makes something, too.
    NO_MEMORY_ONCE,          // Any call that may need memory fails.
    NO_MEMORY,               // So do all after it.
    FULL,                    // Only vkAllocateMemory fails, from then on.
};

enum Kind { SUBMITS, QUERIES, MAKES, ALLOCATES };

#define REPLACED(X) \
    X(vkQueueSubmit, SUBMITS) X(vkQueueSubmit2, SUBMITS) X(vkQueueSubmit2KHR, SUBMITS) \
    X(vkGetFenceStatus, QUERIES) X(vkWaitForFences, QUERIES) X(vkQueueWaitIdle, QUERIES) X(vkDeviceWaitIdle, QUERIES) \
    X(vkWaitSemaphores, QUERIES) X(vkWaitSemaphoresKHR, QUERIES) \
    X(vkGetSemaphoreCounterValue, QUERIES) X(vkGetSemaphoreCounterValueKHR, QUERIES) \
    X(vkAllocateMemory, ALLOCATES) X(vkMapMemory, MAKES) X(vkCreateBuffer, MAKES) X(vkBindBufferMemory, MAKES) \
    X(vkCreateShaderModule, MAKES) X(vkCreateComputePipelines, MAKES) X(vkCreatePipelineLayout, MAKES) \
    X(vkCreateDescriptorSetLayout, MAKES) X(vkCreateDescriptorPool, MAKES) X(vkAllocateDescriptorSets, MAKES) \
    X(vkCreateCommandPool, MAKES) X(vkAllocateCommandBuffers, MAKES) X(vkBeginCommandBuffer, MAKES) \
    X(vkEndCommandBuffer, MAKES) X(vkCreateFence, MAKES) X(vkCreateSemaphore, MAKES) X(vkCreateQueryPool, MAKES)

#define PARAMETERS void *handle, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f
#define ARGUMENTS handle, b, c, d, e, f
typedef int32_t (*Function)(PARAMETERS);
typedef void *(*Lookup)(void *, const char *);

#define DECLARE(name, kind) static Function real_##name;
REPLACED(DECLARE)
static Function real_vkDestroyDevice;
static Lookup real_vkGetDeviceProcAddr;

// A device and its queues begin with the same pointer, which the loader puts there.
static struct Device { void *key, *handle; enum Fault loss; } devices[1024];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static enum Fault fault;
static int calls_left, has_struck;

// The fault strikes once so many calls that it could strike have passed. Gives whether the last one struck.
int stand_in_plan(enum Fault next, int calls) {
    pthread_mutex_lock(&lock);
    int struck = has_struck;
    fault = next, calls_left = calls, has_struck = 0;
    pthread_mutex_unlock(&lock);
    return struck;
}

static struct Device *device_with(void *key) {
    for (size_t i = 0; i < sizeof devices / sizeof *devices; i++)
        if (devices[i].key == key) return &devices[i];
    return NULL;
}

// How many devices hold memory.
int stand_in_devices(void) {
    int count = 0;
    for (size_t i = 0; i < sizeof devices / sizeof *devices; i++) count += devices[i].key != NULL;
    return count;
}

static int can_strike(enum Kind kind) {
    switch (fault) {
        case NONE: return 0;
        case LOST_IN_QUERY: return kind == QUERIES;
        case LOST_ANYWHERE: return 1;
        case NO_MEMORY_ONCE: case NO_MEMORY: return kind != QUERIES;
        case FULL: return kind == ALLOCATES;
        default: return kind == SUBMITS;
    }
}

static int32_t forward(Function real, enum Kind kind, PARAMETERS) {
    pthread_mutex_lock(&lock);
    // A command buffer has the pointer too.
    struct Device *device = device_with(*(void **)handle);
    int32_t result = 1;
    if (device && !device->loss && can_strike(kind) && calls_left-- <= 0) {
        has_struck = 1;
        if (fault >= NO_MEMORY_ONCE) {
            result = OUT_OF_DEVICE_MEMORY;
        } else {
            if (fault == LOST_AFTER_SUBMISSION) result = real(ARGUMENTS);
            // The program will free what the real driver may still be working on.
            real_vkDeviceWaitIdle(device->handle, 0, 0, 0, 0, 0);
            device->loss = fault;
        }
        if (fault < NO_MEMORY) fault = NONE;
    }
    if (result == 1 && device && device->loss) {
        if (kind == SUBMITS && device->loss == LOST_DURING_SUBMISSION) result = SUCCESS;
        else if (kind == SUBMITS || kind == QUERIES || device->loss == LOST_ANYWHERE) result = DEVICE_LOST;
    }
    // A queue serves one thread at a time, and the wait above uses it.
    if (result == 1 && kind == SUBMITS) result = real(ARGUMENTS);
    pthread_mutex_unlock(&lock);
    return result == 1 ? real(ARGUMENTS) : result;
}

#define DEFINE(name, kind) static int32_t own_##name(PARAMETERS) { return forward(real_##name, kind, ARGUMENTS); }
REPLACED(DEFINE)

static int32_t own_vkDestroyDevice(PARAMETERS) {
    pthread_mutex_lock(&lock);
    struct Device *device = device_with(*(void **)handle);
    if (device) memset(device, 0, sizeof *device);
    pthread_mutex_unlock(&lock);
    return real_vkDestroyDevice(ARGUMENTS);
}

static void *own_vkGetDeviceProcAddr(void *handle, const char *wanted) {
    void *real = real_vkGetDeviceProcAddr(handle, wanted);
    pthread_mutex_lock(&lock);
    if (!device_with(*(void **)handle)) *device_with(NULL) = (struct Device){*(void **)handle, handle, NONE};
    pthread_mutex_unlock(&lock);
#define REPLACE(name, kind) if (real && !strcmp(wanted, #name)) return real_##name = real, own_##name;
    REPLACED(REPLACE)
    REPLACE(vkDestroyDevice, 0)
    REPLACE(vkGetDeviceProcAddr, 0)
    return real;
}

static void *real_entry(const char *name) {
    return dlsym(dlopen(REAL_DRIVER, RTLD_NOW), name);
}

int32_t vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((int32_t (*)(uint32_t *))real_entry(__func__))(version);
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *wanted) {
    return ((Lookup)real_entry(__func__))(instance, wanted);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *wanted) {
    void *real = ((Lookup)real_entry(__func__))(instance, wanted);
    REPLACE(vkGetDeviceProcAddr, 0)
    return real;
}
