#include "matloom.h"

#include <math.h>

#include "matloom_registers.h"

/* Define these to reach the registers some other way. */
#ifndef MATLOOM_READ
#define MATLOOM_READ(registers, offset) (((volatile uint32_t *)(registers))[(offset) / 4])
#define MATLOOM_WRITE(registers, offset, value) (MATLOOM_READ(registers, offset) = (value))
#endif

/* Orders accesses to memory and to registers, as the core sees them. */
#ifndef MATLOOM_BARRIER
#if defined(__aarch64__) || (defined(__arm__) && __ARM_ARCH >= 7)
#define MATLOOM_BARRIER() __asm__ volatile("dsb sy" ::: "memory")
#elif defined(__riscv)
#define MATLOOM_BARRIER() __asm__ volatile("fence" ::: "memory")
#else
#define MATLOOM_BARRIER() __sync_synchronize()
#endif
#endif

#define GET(name) MATLOOM_READ(core->registers, MATLOOM_REG_##name)
#define SET(name, value) MATLOOM_WRITE(core->registers, MATLOOM_REG_##name, value)
#define AT(type, address) ((volatile type *)((volatile uint8_t *)core->memory + (address)))

/* Any odd number that weights are unlikely to be. */
#define MARK 0x9e3779b9u

#define STICKY_FLAGS (MATLOOM_CLIPPED_INPUT | MATLOOM_SATURATED | MATLOOM_STEEP_TABLE)

static int is_busy(struct matloom *core) { return (GET(STATUS) & MATLOOM_STATUS_BUSY) != 0; }

/* A reset clears PROGRAM. No program is at offset 0, since a model's inputs lie before it. */
static int has_restarted(struct matloom *core) { return core->loaded && GET(PROGRAM) == 0; }

/* zlib's CRC-32, four bits at a time, so that its table is small. */
static uint32_t crc32_of(const uint8_t *data, size_t bytes) {
    uint32_t table[16], crc = 0xffffffffu;
    for (uint32_t nibble = 0; nibble < 16; nibble++) {
        uint32_t rest = nibble;
        for (int bit = 0; bit < 4; bit++) rest = (rest >> 1) ^ (rest & 1 ? 0xedb88320u : 0);
        table[nibble] = rest;
    }
    for (size_t at = 0; at < bytes; at++) {
        crc ^= data[at];
        crc = (crc >> 4) ^ table[crc & 15];
        crc = (crc >> 4) ^ table[crc & 15];
    }
    return ~crc;
}

/* An image of another model, or of this one for another core, can have the same size. */
static int is_image_of(const struct matloom_model *model, const void *image, size_t bytes) {
    return bytes == model->bytes && crc32_of((const uint8_t *)image, bytes) == model->crc32;
}

/* Not memcpy: uncached memory faults on some of its unaligned accesses. */
static void copy(struct matloom *core, const void *image, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 4) {
        const uint8_t *from = (const uint8_t *)image + at;
        *AT(uint32_t, at) = (uint32_t)from[0] | (uint32_t)from[1] << 8 | (uint32_t)from[2] << 16 |
                            (uint32_t)from[3] << 24;
    }
}

/* The first word of a streaming model's memory says which `struct matloom` loaded it. The mark is
 * odd, so it is never a fresh image's zero. */
static void mark_state(struct matloom *core) {
    core->range_flags = 0;
    if (core->model->state_bytes) *AT(uint32_t, 0) = core->mark = (uint32_t)(uintptr_t)core ^ MARK;
}

static int has_lost_state(struct matloom *core) {
    return core->model->state_bytes && (!core->mark || *AT(uint32_t, 0) != core->mark);
}

/* The memory that this program loaded an image into last, and that image's CRC. */
static volatile void *last_memory;
static uint32_t last_image;

static int is_overwritten(const struct matloom *core) {
    return core->memory == last_memory && core->model->crc32 != last_image;
}

enum matloom_result matloom_load(struct matloom *core, const void *image, size_t bytes) {
    const struct matloom_model *model = core->model;
    if (GET(ID) != MATLOOM_MAGIC) return MATLOOM_NO_CORE;
    if (GET(VERSION) != MATLOOM_VERSIONS || GET(SIGNATURE) != model->signature)
        return MATLOOM_WRONG_CORE;
    if (core->memory_bytes < model->bytes || core->base % MATLOOM_BASE_ALIGNMENT ||
        (uintptr_t)core->memory % 4 || (image && !is_image_of(model, image, bytes)))
        return MATLOOM_BAD_MEMORY;
    if (is_busy(core)) return MATLOOM_BUSY;
    SET(PROGRAM, model->program);
    core->loaded = 1;
    if (image) copy(core, image, bytes);
    last_memory = core->memory, last_image = model->crc32;
    mark_state(core);
    return MATLOOM_OK;
}

enum matloom_result matloom_reset(struct matloom *core, const void *image, size_t bytes) {
    if (!image || bytes != core->model->bytes) return MATLOOM_BAD_MEMORY;
    if (is_busy(core)) return MATLOOM_BUSY;
    if (has_restarted(core)) return MATLOOM_RESTARTED;
    if (has_lost_state(core) || is_overwritten(core)) return matloom_load(core, image, bytes);
    copy(core, image, core->model->state_bytes);
    mark_state(core);
    return MATLOOM_OK;
}

static double to_steps(const struct matloom_conversion *by, size_t index, double value) {
    size_t entry = index / by->repeat % by->count;
    return (by->offsets ? value - by->offsets[entry] : value) / by->scales[entry];
}

static double to_value(const struct matloom_conversion *by, size_t index, int32_t code) {
    size_t entry = index / by->repeat % by->count;
    /* Stored, so that no compiler fuses the two roundings into one. */
    volatile double product = code * by->scales[entry];
    return by->offsets ? product + by->offsets[entry] : product;
}

static enum matloom_result put(struct matloom *core, const struct matloom_slot *slot, size_t index,
                               double value) {
    if (!isfinite(value)) return MATLOOM_BAD_VALUE;
    if (slot->conversion.count) {
        double code = rint(to_steps(&slot->conversion, index, value));
        core->clipped += code < INT16_MIN || code > INT16_MAX;
        AT(int16_t, slot->address)[index] = (int16_t)fmax(INT16_MIN, fmin(INT16_MAX, code));
    } else {
        if (value < 0 || value >= slot->rows || value != rint(value)) return MATLOOM_BAD_VALUE;
        AT(uint32_t, slot->address)[index] = AT(uint32_t, slot->table)[(uint32_t)value];
    }
    return MATLOOM_OK;
}

/* The extremes of the codes of one row so far. */
struct extremes {
    int32_t low, high;
};

static const struct extremes NO_CODES = {INT16_MAX, INT16_MIN};

static void widen(struct extremes *row, int32_t code) {
    if (code < row->low) row->low = code;
    if (code > row->high) row->high = code;
}

static int is_faint(struct extremes row, const struct matloom_faint *limits) {
    int is_small = row.high < limits->peak && -row.low < limits->peak;
    return is_small || row.high - row.low < limits->span;
}

/* The caller's values. Only one of the pointers is set. */
struct given {
    const float *floats;
    const double *doubles;
    const int32_t *ids;
};

static double value_at(struct given values, size_t index) {
    if (values.ids) return values.ids[index];
    return values.floats ? values.floats[index] : values.doubles[index];
}

/* Looks at values that have been written. A row of zeros is exact. */
static int has_faint_row(struct matloom *core, const struct matloom_slot *slot,
                         struct given values, size_t count) {
    const struct matloom_faint *limits = &slot->faint;
    if (!limits->peak && !limits->span) return 0;
    for (size_t first = 0; first + limits->row <= count; first += limits->row) {
        struct extremes row = NO_CODES;
        int all_zero = 1;
        for (size_t index = first; index < first + limits->row; index++) {
            widen(&row, AT(int16_t, slot->address)[index]);
            all_zero &= value_at(values, index) == 0;
        }
        if (!all_zero && is_faint(row, limits)) return 1;
    }
    return 0;
}

/* Returns whether the whole box lies within the input, if its first corner is at this index. */
static int box_fits(const struct matloom_flat *flat, size_t corner) {
    for (uint32_t axis = flat->rank; axis--; corner /= flat->shape[axis])
        if (corner % flat->shape[axis] + flat->box[axis] > flat->shape[axis]) return 0;
    return 1;
}

/* Returns how far a box's value lies from its first corner, given its row-major index in the box. */
static size_t from_corner(const struct matloom_flat *flat, size_t index) {
    size_t distance = 0, stride = 1;
    for (uint32_t axis = flat->rank; axis--; index /= flat->box[axis]) {
        distance += index % flat->box[axis] * stride;
        stride *= flat->shape[axis];
    }
    return distance;
}

/* Looks at values that have been written. Most boxes are seen to vary after two or three codes. */
static int has_flat_box(struct matloom *core, const struct matloom_slot *slot, struct given values,
                        size_t count) {
    const struct matloom_flat *flat = &slot->flat;
    size_t in_a_box = 1;
    if (!flat->span) return 0;
    for (uint32_t axis = 0; axis < flat->rank; axis++) in_a_box *= flat->box[axis];
    for (size_t corner = 0; corner < count; corner++) {
        if (!box_fits(flat, corner)) continue;
        struct extremes box = NO_CODES;
        int counts = flat->zeros;
        for (size_t n = 0; n < in_a_box && box.high - box.low < flat->span; n++) {
            size_t index = corner + from_corner(flat, n);
            widen(&box, AT(int16_t, slot->address)[index]);
            counts |= value_at(values, index) != 0;
        }
        if (counts && box.high - box.low < flat->span) return 1;
    }
    return 0;
}

static enum matloom_result fill(struct matloom *core, uint32_t which, struct given values,
                                size_t count) {
    if (which >= core->model->input_count) return MATLOOM_BAD_TENSOR;
    const struct matloom_input *input = &core->model->inputs[which];
    if (input->fixed || count != input->count) return MATLOOM_BAD_TENSOR;
    if (is_busy(core)) return MATLOOM_BUSY;
    uint32_t clipped = core->clipped;
    uint8_t flags = 0;
    for (uint32_t slot = 0; slot < input->slot_count; slot++) {
        for (size_t index = 0; index < count; index++) {
            double value = value_at(values, index);
            enum matloom_result result = put(core, &input->slots[slot], index, value);
            if (result != MATLOOM_OK) return result;
        }
        const struct matloom_slot *written = &input->slots[slot];
        if (values.ids || !written->conversion.count) continue;
        if (has_faint_row(core, written, values, count) ||
            has_flat_box(core, written, values, count))
            flags |= MATLOOM_FAINT_INPUT;
    }
    if (core->clipped != clipped) flags |= MATLOOM_CLIPPED_INPUT;
    if (which < MATLOOM_FLAGGED_INPUTS) core->input_flags[which] = flags;
    else core->input_flags[MATLOOM_FLAGGED_INPUTS - 1] |= flags;
    return MATLOOM_OK;
}

enum matloom_result matloom_write_floats(struct matloom *core, uint32_t input, const float *values,
                                         size_t count) {
    struct given given = {values, NULL, NULL};
    return fill(core, input, given, count);
}

enum matloom_result matloom_write_doubles(struct matloom *core, uint32_t input,
                                          const double *values, size_t count) {
    struct given given = {NULL, values, NULL};
    return fill(core, input, given, count);
}

enum matloom_result matloom_write_ids(struct matloom *core, uint32_t input, const int32_t *ids,
                                      size_t count) {
    struct given given = {NULL, NULL, ids};
    return fill(core, input, given, count);
}

enum matloom_result matloom_start(struct matloom *core) {
    if (is_busy(core)) return MATLOOM_BUSY;
    if (has_restarted(core)) return MATLOOM_RESTARTED;
    if (has_lost_state(core) || is_overwritten(core)) return MATLOOM_STATE_LOST;
    core->range_flags &= core->model->state_bytes ? STICKY_FLAGS : 0;
    for (int n = 0; n < MATLOOM_FLAGGED_INPUTS; n++) core->range_flags |= core->input_flags[n];
    SET(PROGRAM, core->model->program);
    SET(BASE_LOW, (uint32_t)core->base);
    SET(BASE_HIGH, (uint32_t)(core->base >> 32));
    MATLOOM_BARRIER();
    SET(CONTROL, MATLOOM_CONTROL_START);
    return MATLOOM_OK;
}

/* Returns where an element of a strided result lies, in codes, given its row-major index. */
static ptrdiff_t place_of(size_t index, uint32_t rank, const uint32_t *shape,
                          const int32_t *strides) {
    ptrdiff_t place = 0;
    for (uint32_t axis = rank; axis--; index /= shape[axis])
        place += (ptrdiff_t)(index % shape[axis]) * strides[axis];
    return place;
}

static int has_suspect_result(struct matloom *core) {
    for (uint32_t n = 0; n < core->model->table_count; n++) {
        const struct matloom_table *table = &core->model->tables[n];
        for (size_t index = 0; index < table->count; index++) {
            ptrdiff_t place = place_of(index, table->rank, table->shape, table->strides);
            uint32_t run = (uint32_t)(AT(int16_t, table->address)[place] - INT16_MIN) / 64;
            if (table->suspect[run / 8] >> run % 8 & 1) return 1;
        }
    }
    return 0;
}

enum matloom_result matloom_wait(struct matloom *core, uint32_t polls) {
    while (polls--) {
        uint32_t status = GET(STATUS);
        if (status & MATLOOM_STATUS_BUSY) continue;
        MATLOOM_BARRIER();
        SET(IRQ_PENDING, MATLOOM_IRQ_PENDING_DONE);
        core->fault = (status & MATLOOM_STATUS_FAULT) >> MATLOOM_STATUS_FAULT_SHIFT;
        core->cycles = GET(CYCLES);
        core->saturations = GET(SATURATIONS);
        if (core->saturations) core->range_flags |= MATLOOM_SATURATED;
        if (has_suspect_result(core)) core->range_flags |= MATLOOM_STEEP_TABLE;
        if (has_restarted(core)) return MATLOOM_RESTARTED;
        if (core->fault != MATLOOM_FAULT_NONE) core->mark = 0;
        return core->fault == MATLOOM_FAULT_NONE ? MATLOOM_OK : MATLOOM_FAULT;
    }
    return MATLOOM_BUSY;
}

void matloom_abort(struct matloom *core) { SET(CONTROL, MATLOOM_CONTROL_ABORT); }

void matloom_enable_interrupt(struct matloom *core, int enabled) {
    SET(IRQ_ENABLE, enabled ? MATLOOM_IRQ_ENABLE_DONE : 0);
}

static enum matloom_result read_output(struct matloom *core, uint32_t which, float *floats,
                                       double *doubles, size_t count) {
    if (which >= core->model->output_count) return MATLOOM_BAD_TENSOR;
    const struct matloom_output *output = &core->model->outputs[which];
    if (count != output->count || (floats && output->needs_doubles)) return MATLOOM_BAD_TENSOR;
    uint32_t status = GET(STATUS);
    if (status & MATLOOM_STATUS_BUSY) return MATLOOM_BUSY;
    if (status & MATLOOM_STATUS_FAULT) return MATLOOM_FAULT;
    struct extremes row = NO_CODES;
    for (size_t index = 0; index < count; index++) {
        ptrdiff_t place = place_of(index, output->rank, output->shape, output->strides);
        int32_t code = AT(int16_t, output->address)[place];
        double value = to_value(&output->conversion, index, code);
        if (floats) floats[index] = (float)value;
        else doubles[index] = value;
        widen(&row, code);
        if ((index + 1) % output->faint.row) continue;
        if (is_faint(row, &output->faint)) core->range_flags |= MATLOOM_FAINT_OUTPUT;
        row = NO_CODES;
    }
    MATLOOM_BARRIER();
    if (has_restarted(core)) return MATLOOM_RESTARTED;
    return core->range_flags ? MATLOOM_OUT_OF_RANGE : MATLOOM_OK;
}

enum matloom_result matloom_read_floats(struct matloom *core, uint32_t output, float *values,
                                        size_t count) {
    return read_output(core, output, values, NULL, count);
}

enum matloom_result matloom_read_doubles(struct matloom *core, uint32_t output, double *values,
                                         size_t count) {
    return read_output(core, output, NULL, values, count);
}
