/* ScaLAPACK before 2.2.3 reads PDLACON's output EST before it sets it, so what lies on the stack decides whether its
 * ranks agree, on any MPI (its issue 121). Preloaded, this gives EST the first value that later releases do. */
#define _GNU_SOURCE
#include <dlfcn.h>

typedef void Estimate(int *, double *, int *, int *, int *, double *, int *, int *, int *, int *, double *, int *);

void pdlacon_(int *n, double *v, int *iv, int *jv, int *descv, double *x, int *ix, int *jx, int *descx, int *signs,
              double *estimate, int *stage) {
    Estimate *original = (Estimate *)dlsym(RTLD_NEXT, "pdlacon_");
    *estimate = 0;
    original(n, v, iv, jv, descv, x, ix, jx, descx, signs, estimate, stage);
}
