/* Exports the functions of NVIDIA's libraries, and dispatches each as loader.py has configured.
 *
 * `exports.h` is generated at build time, with one EXPORT(name) for each call in libraries/. CUDA's
 * headers are not needed: every argument that matters is an integer or a pointer, so one word. */

typedef unsigned long word;

/* loader.py has the same two structures. */
struct output {
    word argument_index, size_bytes;
    const char *data; /* null for a new handle */
};
struct call {
    word (*callback)(const word *arguments);
    word result, output_count;
    const struct output *outputs;
};

#define ATOMIC_ADD(counter, amount) __atomic_add_fetch(&(counter), amount, __ATOMIC_SEQ_CST)

/* Handles are distinct, because torch uses them as keys. They point at zeros, so a real library
 * that receives one treats it as uninitialized. */
static char handles[1 << 24];
static word handle_offset;

static word dispatch_call(const struct call *call, const word *arguments) {
    if (call->callback) return call->callback(arguments);
    for (word i = 0; i < call->output_count; i++) {
        const struct output *output = &call->outputs[i];
        char *target = (char *)arguments[output->argument_index];
        if (!target) continue;
        if (output->data) __builtin_memcpy(target, output->data, output->size_bytes);
        else *(char **)target = handles + ATOMIC_ADD(handle_offset, 8) % (sizeof handles / 2);
    }
    return call->result;
}

/* No function has more than 20 arguments that matter. Reading past the real ones is harmless. */
#define EXPORT(name)                                                                          \
    struct call memrepro_##name;                                                              \
    word name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, \
              word k, word l, word m, word n, word o, word p, word q, word r, word s, word t) { \
        word arguments[] = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t};      \
        return dispatch_call(&memrepro_##name, arguments);                                    \
    }
#include "exports.h"

#if IS_DRIVER
/* The calls for device memory are defined here and nowhere else. torch makes them while it holds
 * its allocator's lock, so waiting for the GIL could deadlock.
 *
 * Each allocation gets a 4 TiB slot of addresses that no process can map, so device memory takes
 * no host memory. Slots are assigned in descending order, like the driver's addresses. */
#define ALIAS(name, target) __typeof__(target) name __attribute__((alias(#target)))
enum { SLOT_BITS = 42, SLOT_COUNT = 1 << 20, INVALID_VALUE = 1, OUT_OF_MEMORY = 2 };
static word slot_bytes[SLOT_COUNT];
word memrepro_slot_cursor, memrepro_limit_bytes, memrepro_used_bytes, memrepro_total_bytes;
word (*memrepro_read_device)(const word *arguments);
word (*memrepro_write_device)(const word *arguments); /* may be null */

static int is_on_device(word address) { return address >> SLOT_BITS >= SLOT_COUNT; }
static word *get_slot(word address) { return &slot_bytes[(address >> SLOT_BITS) - SLOT_COUNT]; }

static word reserve_slot(word *address) {
    do *address = (2 * SLOT_COUNT - 1 - ATOMIC_ADD(memrepro_slot_cursor, 1) % SLOT_COUNT)
                  << SLOT_BITS;
    while (*get_slot(*address));
    return 0;
}
ALIAS(cuMemAddressReserve, reserve_slot);

word cudaMalloc(word *address, word size_bytes) {
    if (size_bytes > memrepro_limit_bytes) return OUT_OF_MEMORY;
    if (ATOMIC_ADD(memrepro_used_bytes, size_bytes) > memrepro_limit_bytes) {
        ATOMIC_ADD(memrepro_used_bytes, -size_bytes);
        return OUT_OF_MEMORY;
    }
    reserve_slot(address);
    *get_slot(*address) = size_bytes;
    return 0;
}
ALIAS(cuMemCreate, cudaMalloc);

word cudaFree(word address) {
    if (!is_on_device(address)) return address ? INVALID_VALUE : 0;
    ATOMIC_ADD(memrepro_used_bytes, -*get_slot(address));
    *get_slot(address) = 0;
    return 0;
}
ALIAS(cuMemRelease, cudaFree);

word cudaMemGetInfo(word *free_bytes, word *total_bytes) {
    *free_bytes = memrepro_limit_bytes - memrepro_used_bytes;
    *total_bytes = memrepro_total_bytes;
    return 0;
}

word cudaMemcpy(word target, word source, word size_bytes) {
    word arguments[] = {target, source, size_bytes};
    if (is_on_device(target) && is_on_device(source)) return 0;
    if (is_on_device(target)) return memrepro_write_device ? memrepro_write_device(arguments) : 0;
    if (is_on_device(source)) return memrepro_read_device(arguments);
    __builtin_memmove((void *)target, (void *)source, size_bytes);
    return 0;
}
ALIAS(cudaMemcpyAsync, cudaMemcpy);
#endif
