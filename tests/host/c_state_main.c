/* Steps a streaming model on the Verilated core, and prints each output. Then loses its state. */
#include <assert.h>
#include <stdio.h>

#include "matloom_model.h"

void soc_reset(void *memory, uint64_t bytes, uint64_t base);

#define BASE 0x10000000ull
#define POLLS 100000

static uint32_t ram[65536], image[65536];

static void step(struct matloom *core, float value) {
    float x[MATLOOM_INPUT0_COUNT], y[MATLOOM_OUTPUT0_COUNT];
    for (unsigned n = 0; n < MATLOOM_INPUT0_COUNT; n++) x[n] = value;
    assert(matloom_write_floats(core, 0, x, MATLOOM_INPUT0_COUNT) == MATLOOM_OK);
    assert(matloom_start(core) == MATLOOM_OK && matloom_wait(core, POLLS) == MATLOOM_OK);
    assert(matloom_read_floats(core, 0, y, MATLOOM_OUTPUT0_COUNT) == MATLOOM_OK);
    fwrite(y, sizeof y, 1, stdout);
}

int main(void) {
    size_t bytes = fread(image, 1, sizeof image, stdin);
    struct matloom core = {
        .model = &matloom_model, .memory = ram, .base = BASE, .memory_bytes = sizeof ram};
    struct matloom other = core;
    soc_reset(ram, sizeof ram, BASE);
    assert(matloom_load(&core, image, bytes) == MATLOOM_OK);
    step(&core, 1), step(&core, -1), step(&core, 1);
    assert(matloom_reset(&core, image, bytes) == MATLOOM_OK);
    step(&core, 1);

    assert(matloom_load(&other, image, bytes) == MATLOOM_OK);
    step(&other, 1);
    assert(matloom_start(&core) == MATLOOM_STATE_LOST);
    assert(matloom_reset(&core, image, bytes) == MATLOOM_OK);
    step(&core, 1);
    return 0;
}
