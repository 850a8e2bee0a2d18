// Precedes a hosted source (rtkernels/jit/headers.py). It holds what device code can use of the C library, most of
// which nvcc includes unasked, so <math.h>, <cstdio> and the like are empty. NVRTC has the functions built in; only the
// macros, the types and the names in std:: are missing.
#pragma once
#pragma nv_diag_suppress 47  // CCCL, and sources written for NVRTC, define some of these macros again

#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/cstdint>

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
using ::ilogb, ::isfinite, ::isinf, ::isnan, ::ldexp, ::lgamma, ::llrint, ::llround, ::log, ::log10, ::log1p, ::log2;
using ::logb, ::lrint, ::lround, ::modf, ::nearbyint, ::nextafter, ::pow, ::remainder, ::rint, ::round, ::scalbn;
using ::powf, ::roundf, ::sinf, ::sqrtf, ::tanhf;
using ::printf, ::malloc, ::free, ::memcpy, ::memset, ::abs, ::labs, ::llabs;
using ::signbit, ::sin, ::sinh, ::sqrt, ::tan, ::tanh, ::tgamma, ::trunc;
using ::size_t, ::ptrdiff_t, ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t, ::intmax_t, ::uint8_t, ::uint16_t;
using ::uint32_t, ::uint64_t, ::uintptr_t, ::uintmax_t;
}  // namespace std
