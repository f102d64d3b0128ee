/* A driver for matloom's AXI core: C99, little-endian, no heap and no operating system.
 *
 * Each function returns MATLOOM_OK or an error. Keep the core's memory out of the processor's
 * cache, or flush it before matloom_start and invalidate it after matloom_wait.
 */
#ifndef MATLOOM_H
#define MATLOOM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum matloom_result {
    MATLOOM_OK = 0,
    MATLOOM_NO_CORE,    /* The registers are not a matloom core's. */
    MATLOOM_WRONG_CORE, /* The image was made for another Arch, or by another version. */
    MATLOOM_BAD_MEMORY, /* Too small or misaligned; or the image is not this model's. */
    MATLOOM_BAD_TENSOR, /* No such tensor, a fixed input, or the wrong count or type. */
    MATLOOM_BAD_VALUE,  /* NaN, infinity, or an id that its table lacks. */
    MATLOOM_BUSY,       /* A program is still running. */
    MATLOOM_FAULT,      /* The core stopped early, and `fault` says why. */
    MATLOOM_RESTARTED,  /* The core has been reset. Load every model again, and its inputs. */
    MATLOOM_STATE_LOST, /* A run failed, or another image overwrote this one. Load it again. */
    /* The values were read, but may be wrong: the run lay outside the model's range. */
    MATLOOM_OUT_OF_RANGE
};

/* Why a run was out of range. */
enum matloom_range_flag {
    MATLOOM_CLIPPED_INPUT = 1,
    MATLOOM_FAINT_INPUT = 2,
    MATLOOM_SATURATED = 4,
    MATLOOM_STEEP_TABLE = 8,
    MATLOOM_FAINT_OUTPUT = 16
};

/* Flags are kept for each of this many inputs. Any further ones share the last entry. */
#define MATLOOM_FLAGGED_INPUTS 16

/* Each `row` consecutive codes are faint, unless they reach both this `peak` and this `span`. */
struct matloom_faint {
    uint32_t row;
    int32_t peak, span;
};

/* In codes of this `shape`, a `box` at any place is flat if it spans less than `span`. One of exact
 * zeros counts only if `zeros` is set. */
struct matloom_flat {
    uint32_t rank;
    const uint32_t *shape, *box;
    int32_t span;
    int zeros;
};

/* A real value is its code times a scale, plus an offset. Each of the `count` scales serves `repeat`
 * consecutive values, and then the list starts again. `offsets` is a list like it, or NULL. */
struct matloom_conversion {
    uint32_t count, repeat;
    const double *scales, *offsets;
};

/* One place that an input goes: as int16 codes if there are scales, else as a row's offset. */
struct matloom_slot {
    uint32_t address;
    struct matloom_conversion conversion;
    uint32_t table, rows;
    struct matloom_faint faint;
    struct matloom_flat flat;
};

struct matloom_input {
    uint32_t count;
    int fixed;
    uint32_t slot_count;
    const struct matloom_slot *slots;
};

struct matloom_output {
    uint32_t count, address, rank;
    const uint32_t *shape;
    const int32_t *strides; /* in codes */
    struct matloom_conversion conversion;
    struct matloom_faint faint;
    int needs_doubles; /* A float would round its changes away, as it does a Unix time's. */
};

/* The results of a function that is too steep or too large for its table somewhere. */
struct matloom_table {
    uint32_t count, address, rank;
    const uint32_t *shape;
    const int32_t *strides;
    const uint8_t *suspect; /* A bit for each run of 64 codes, from the lowest. */
};

/* matloom_model.h defines one. */
struct matloom_model {
    uint32_t signature, bytes, crc32, program;
    uint32_t input_count;
    const struct matloom_input *inputs;
    uint32_t output_count;
    const struct matloom_output *outputs;
    uint32_t state_bytes; /* What a streaming model keeps between runs, at the image's start. */
    uint32_t table_count;
    const struct matloom_table *tables;
};

struct matloom {
    /* Set these, and leave the rest zero. */
    const struct matloom_model *model;
    volatile void *registers;
    volatile void *memory; /* as the processor sees it */
    uint64_t base;         /* the same memory as the core sees it; a multiple of 4096 */
    size_t memory_bytes;

    /* Of the last program. */
    uint32_t fault, cycles, saturations;
    /* Its `enum matloom_range_flag` bits. A streaming model keeps all but the faint ones until a
     * reset, since its state may be off. */
    uint32_t range_flags;
    uint8_t input_flags[MATLOOM_FLAGGED_INPUTS];
    /* Input values that were out of range, since you last cleared it. */
    uint32_t clipped;
    /* Whether matloom_load has succeeded. From then on, a reset of the core is an error. */
    int loaded;
    /* Of a streaming model: what the first word of its memory must hold before the next run. */
    uint32_t mark;
};

/* Checks that the core is the one that the model was laid out for and that the image is the
 * model's, and copies the image to memory. Pass NULL for an image that is there already. */
enum matloom_result matloom_load(struct matloom *core, const void *image, size_t bytes);

/* Puts a streaming model's state back to what it was at export, from the same image. */
enum matloom_result matloom_reset(struct matloom *core, const void *image, size_t bytes);

/* Fill an input with `count` values in row-major order. After an error it is partly written. */
enum matloom_result matloom_write_floats(struct matloom *core, uint32_t input, const float *values,
                                         size_t count);
enum matloom_result matloom_write_doubles(struct matloom *core, uint32_t input,
                                          const double *values, size_t count);
enum matloom_result matloom_write_ids(struct matloom *core, uint32_t input, const int32_t *ids,
                                      size_t count);

enum matloom_result matloom_start(struct matloom *core);

/* Looks at most `polls` times, and gives MATLOOM_BUSY if the program has not ended. Otherwise it
 * clears the interrupt, so a handler can call it with `polls` of 1. */
enum matloom_result matloom_wait(struct matloom *core, uint32_t polls);

/* Asks the program to stop. matloom_wait tells when it has. */
void matloom_abort(struct matloom *core);

void matloom_enable_interrupt(struct matloom *core, int enabled);

/* Gives MATLOOM_OUT_OF_RANGE if any of `range_flags` is set. Unlike the Python driver, this one
 * cannot measure whether the values are then wrong. */
enum matloom_result matloom_read_floats(struct matloom *core, uint32_t output, float *values,
                                        size_t count);
enum matloom_result matloom_read_doubles(struct matloom *core, uint32_t output, double *values,
                                         size_t count);

#ifdef __cplusplus
}
#endif

#endif
