/* Prints an MRC map of three unequal blobs, so that no two of its projections are alike. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>

enum { SIDE = 32, FLOAT_MODE = 2 };

int main(void) {
    static const struct { float x, y, z, width; } BLOBS[] = {{16, 16, 16, 18}, {22, 13, 17, 6}, {12, 20, 10, 3}};
    struct {
        int32_t size[3], mode, start[3], samples[3];
        float lengths[3], angles[3];
        int32_t axes[3], unused[33];
        char format[4];
        uint8_t byte_order[4], rest[808];
    } header = {.size = {SIDE, SIDE, SIDE},    .mode = FLOAT_MODE,     .samples = {SIDE, SIDE, SIDE},
                .lengths = {SIDE, SIDE, SIDE}, .angles = {90, 90, 90}, .axes = {1, 2, 3},
                .format = {'M', 'A', 'P', ' '}, .byte_order = {0x44, 0x44}};
    fwrite(&header, sizeof header, 1, stdout);
    for (int at = 0; at < SIDE * SIDE * SIDE; at++) {
        float density = 0;
        for (size_t each = 0; each < sizeof BLOBS / sizeof *BLOBS; each++) {
            float x = at % SIDE - BLOBS[each].x, y = at / SIDE % SIDE - BLOBS[each].y;
            float z = at / SIDE / SIDE - BLOBS[each].z;
            density += expf(-(x * x + y * y + z * z) / BLOBS[each].width);
        }
        fwrite(&density, sizeof density, 1, stdout);
    }
    return fclose(stdout) != 0;
}
