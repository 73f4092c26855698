/* What comes before the loops of a graph. */

#include <tgmath.h>

typedef long long i64;
typedef union { void *pointer; i64 integer; double real; } Argument;

/* As in torch, a NaN wins, and a remainder has the sign of the divisor. */
#define MAX(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define MIN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define MODULO(rest, by) ({ __auto_type r = (rest); (r != 0) & ((r < 0) != ((by) < 0)) ? r + (by) : r; })
/* Both sides are computed, so that the loop has no branch. */
#define SELECT(condition, a, b) ({ __typeof__((a) + (b)) yes = (a), no = (b); (condition) ? yes : no; })

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) /* whose library has these for vectors */
#define ON_VECTORS(name) __attribute__((simd("notinbranch"), const)) float(name)(float);
ON_VECTORS(expf) ON_VECTORS(logf) ON_VECTORS(sinf) ON_VECTORS(cosf)
#if __GLIBC_PREREQ(2, 35)
ON_VECTORS(expm1f) ON_VECTORS(log1pf) ON_VECTORS(sinhf) ON_VECTORS(asinhf)
#endif
#endif

#ifdef __FP_FAST_FMAF
#define HORNER(x, higher, term) __builtin_fmaf(x, higher, term)
#else
#define HORNER(x, higher, term) ((x) * (higher) + (term))
#endif

/* A rational fit, within 4e-7 of the value and several times as fast as the library's. From 9 on, tanh rounds to 1. */
__attribute__((always_inline)) static inline float float_tanh(float x) {
    float u = x * x;
    float above = HORNER(u, HORNER(u, HORNER(u, HORNER(u, 1.34198253e-8f, 2.0661264e-5f), 3.49899614e-3f), 0.133839801f), 1);
    float below = HORNER(u, HORNER(u, HORNER(u, HORNER(u, 7.80473044e-7f, 3.29103845e-4f), 0.0258902069f), 0.46717301f), 1);
    float y = x * above / below;
    return (u > 81) | (y * y > 1) ? __builtin_copysignf(1, x) : y;
}
#undef tanh
#define tanh(x) _Generic((x), float: float_tanh, default: tanh)(x)
