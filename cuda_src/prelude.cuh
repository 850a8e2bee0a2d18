// Precedes a hosted source (rtkernels/jit/headers.py). It holds what device code can use of the C library, most of
// which nvcc includes unasked, so <math.h>, <cstdio> and the like are empty. NVRTC has the functions built in; only the
// macros, the types and the names in std:: are missing.
#pragma once
#pragma nv_diag_suppress 47  // CCCL, and sources written for NVRTC, define some of these macros again

#include <cuda/std/climits>
#include <cuda/std/cstdint>

#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_MIN_10_EXP (-37)
#define FLT_MAX_10_EXP 38
#define FLT_EPSILON 1.19209290e-7f
#define FLT_TRUE_MIN 1.40129846e-45f
#define FLT_MIN 1.17549435e-38f
#define FLT_MAX 3.40282347e+38f

#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_MIN_10_EXP (-307)
#define DBL_MAX_10_EXP 308
#define DBL_EPSILON 2.2204460492503131e-16
#define DBL_TRUE_MIN 4.9406564584124654e-324
#define DBL_MIN 2.2250738585072014e-308
#define DBL_MAX 1.7976931348623157e+308

#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)

#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

#define RAND_MAX 2147483647
#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1

#define PRId32 "d"
#define PRIi32 "i"
#define PRIu32 "u"
#define PRIx32 "x"
#define PRId64 "lld"
#define PRIi64 "lli"
#define PRIu64 "llu"
#define PRIx64 "llx"

#ifndef SIZE_MAX
#define SIZE_MAX 18446744073709551615ul
#endif

#ifndef offsetof
#define offsetof(type, member) size_t(__INTADDR__(&((type*)0)->member))
#endif

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef long ssize_t;

namespace std {
typedef decltype(nullptr) nullptr_t;
using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::cbrt, ::ceil, ::copysign, ::cos, ::cosh, ::erf;
using ::ceilf, ::cosf, ::erff, ::exp2f, ::expf, ::fabsf, ::floorf, ::fmaf, ::fmaxf, ::fminf, ::fmodf, ::log2f, ::logf;
using ::erfc, ::exp, ::exp2, ::expm1, ::fabs, ::fdim, ::floor, ::fma, ::fmax, ::fmin, ::fmod, ::frexp, ::hypot;
using ::erfcf, ::expm1f, ::frexpf, ::hypotf, ::ldexpf, ::log10f, ::log1pf, ::nearbyintf, ::rintf, ::sinhf, ::tanf;
using ::ilogb, ::isfinite, ::isinf, ::isnan, ::ldexp, ::lgamma, ::llrint, ::llround, ::log, ::log10, ::log1p, ::log2;
using ::int_fast8_t, ::int_fast16_t, ::int_fast32_t, ::int_fast64_t;
using ::int_least8_t, ::int_least16_t, ::int_least32_t, ::int_least64_t;
using ::logb, ::lrint, ::lround, ::modf, ::nearbyint, ::nextafter, ::pow, ::remainder, ::rint, ::round, ::scalbn;
using ::powf, ::roundf, ::sinf, ::sqrtf, ::tanhf, ::acosf, ::asinf, ::atan2f, ::atanf, ::cbrtf, ::copysignf, ::coshf;
using ::printf, ::malloc, ::free, ::memcpy, ::memset, ::abs, ::labs, ::llabs;
using ::signbit, ::sin, ::sinh, ::sqrt, ::tan, ::tanh, ::tgamma, ::trunc;
using ::size_t, ::ptrdiff_t, ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t, ::intmax_t, ::uint8_t, ::uint16_t;
using ::truncf, ::lrintf, ::lroundf;
using ::uint32_t, ::uint64_t, ::uintptr_t, ::uintmax_t;
using ::uint_fast8_t, ::uint_fast16_t, ::uint_fast32_t, ::uint_fast64_t;
using ::uint_least8_t, ::uint_least16_t, ::uint_least32_t, ::uint_least64_t;
}  // namespace std
