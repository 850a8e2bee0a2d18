// What Hopper adds: clusters, barriers in shared memory, bulk tensor copies (TMA) and warpgroup matrix products
// (wgmma).
#ifndef RTKERNELS_SM90_PTX_CUH  // the CPU emulator defines this, and brings its own
#define RTKERNELS_SM90_PTX_CUH

#include "fp8.cuh"
#include "mma.cuh"

namespace rtkernels {

// Moves registers between warpgroups. Each role must be one branch of a single if/else.
template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A barrier for all threads of the cluster, after which each sees what the others wrote to their shared memory. Plain
// `arrive` would also wait until all global stores are visible.
__device__ inline void sync_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
}

// The same, for a block that only has to outlive the others' reads. Its own have arrived, so it needs no fence.
__device__ inline void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// 16 bytes of the shared memory of block `rank` of this cluster.
__device__ inline float4 load_from_block(int rank, u32 address) {
  float4 four;
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
      : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
      : "r"(address), "r"(rank)
      : "memory");
  return four;
}

// Orders ordinary accesses to shared memory with those of TMA and wgmma.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when enough arrivals, and all bytes that were announced, have come.
struct Barrier {
  u64 state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // One arrival for this thread, which may count as several. racecheck can't follow one lane arriving for its warp.
  __device__ void arrive(int count = 1) { arrive_if(true, count); }

  // Without a branch, so that it can stand between two wgmmas.
  __device__ void arrive_if(bool condition, int count = 1) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(
                     shared_address(this)),
                 "r"(count), "r"(int(condition))
                 : "memory");
  }

  // The same, at this barrier's counterpart in block `rank` of the cluster, which must outlive the arrival.
  __device__ void arrive_in_block_if(bool condition, int rank) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 at; setp.ne.b32 p, %2, 0; @p mapa.shared::cluster.u32 at, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(shared_address(this)),
        "r"(rank), "r"(int(condition))
        : "memory");
  }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // One arrival for this thread, once its copy_async calls have landed. synccheck misreads the form without .noinc.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Returns once the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  __device__ void wait(u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// Has the L2 cache fetch a stretch of memory. Its start and its length are multiples of 16 bytes.
__device__ inline void prefetch_bytes(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // Starts a copy of the box at (x, y, z, w), innermost first. Its bytes count towards `barrier`.
  __device__ void load(u32 to, int x, int y, int z, int w, Barrier& barrier, u64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
        "l"(this), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&barrier)), "l"(policy)
        : "memory");
  }

  // The same, with one read of L2, to that place and that barrier in both blocks of a cluster of two.
  __device__ void load_for_pair(u32 to, int x, int y, int z, int w, Barrier& barrier, u64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
        "l"(this), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&barrier)), "h"((unsigned short)0b11), "l"(policy)
        : "memory");
  }

  // Has the L2 cache fetch that box. This is safe before a PDL wait.
  __device__ void prefetch(int x, int y, int z, int w) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(this), "r"(x), "r"(y),
                 "r"(z), "r"(w)
                 : "memory");
  }
};

// Four 8x8 matrices, laid out as in load_matrices.
__device__ inline void store_matrices(u32 row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// The compiler's own uses of these registers stay on their side of this statement.
template <int kCount>
__device__ void pin(float (&sum)[kCount]) {
#pragma unroll
  for (float& value : sum) asm volatile("" : "+f"(value)::"memory");
}

// A batch of wgmmas stands between begin and commit, and has ended after wait. Its `sums` are pinned outside it.
template <class... Sums>
__device__ void wgmma_begin(Sums&... sums) {
  (pin(sums), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <class... Sums>
__device__ void wgmma_wait(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(sums), ...);
}

// For all batches but the last, which may go on with the same sums.
__device__ inline void wgmma_wait_for_earlier() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// clang-format off
#define RTKERNELS_SUM4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define RTKERNELS_SUM8(i) RTKERNELS_SUM4(i), RTKERNELS_SUM4(i + 4)
#define RTKERNELS_SUM16(i) RTKERNELS_SUM8(i), RTKERNELS_SUM8(i + 8)
#define RTKERNELS_SUM32(i) RTKERNELS_SUM16(i), RTKERNELS_SUM16(i + 16)
#define RTKERNELS_SUM64(i) RTKERNELS_SUM32(i), RTKERNELS_SUM32(i + 32)
#define RTKERNELS_SUM96(i) RTKERNELS_SUM64(i), RTKERNELS_SUM32(i + 64)
#define RTKERNELS_SUM104(i) RTKERNELS_SUM96(i), RTKERNELS_SUM4(i + 96), RTKERNELS_SUM4(i + 100)
#define RTKERNELS_SUM128(i) RTKERNELS_SUM64(i), RTKERNELS_SUM64(i + 64)
#define RTKERNELS_8_OPERANDS "%0, %1, %2, %3, %4, %5, %6, %7"
#define RTKERNELS_16_OPERANDS RTKERNELS_8_OPERANDS ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RTKERNELS_32_OPERANDS RTKERNELS_16_OPERANDS ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define RTKERNELS_64_OPERANDS RTKERNELS_32_OPERANDS ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RTKERNELS_96_OPERANDS RTKERNELS_64_OPERANDS ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define RTKERNELS_104_OPERANDS RTKERNELS_96_OPERANDS ", %96, %97, %98, %99, %100, %101, %102, %103"
#define RTKERNELS_128_OPERANDS RTKERNELS_104_OPERANDS ", " \
  "%104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The instruction for one n, with `a` in registers and in shared memory. i0 to i6 number the operands after the sums.
#define RTKERNELS_WGMMA(T, name, n, count, i0, i1, i2, i3, i4, i5, i6)                                           \
  template <bool kTransposed>                                                                                    \
  __device__ void wgmma_instruction(T, Columns<n>, float* sum, const u32 (&a)[4], u64 b, bool add) {             \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " i5 ", 0;"                                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." name "." name " {" RTKERNELS_##count##_OPERANDS \
                 "}, {" i0 ", " i1 ", " i2 ", " i3 "}, " i4 ", p, 1, 1, " i6 "; }"                               \
                 : RTKERNELS_SUM##count(0)                                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(kTransposed)));    \
  }                                                                                                              \
  template <bool kTransposed>                                                                                    \
  __device__ void wgmma_instruction(T, Columns<n>, float* sum, u64 a, u64 b, bool add) {                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " i2 ", 0;"                                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." name "." name " {" RTKERNELS_##count##_OPERANDS \
                 "}, " i0 ", " i1 ", p, 1, 1, 0, " i3 "; }"                                                      \
                 : RTKERNELS_SUM##count(0) : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransposed)));              \
  }
#define RTKERNELS_WGMMAS(T, name)                                                     \
  RTKERNELS_WGMMA(T, name, 16, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14")      \
  RTKERNELS_WGMMA(T, name, 32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")   \
  RTKERNELS_WGMMA(T, name, 64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")   \
  RTKERNELS_WGMMA(T, name, 128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")  \
  RTKERNELS_WGMMA(T, name, 208, 104, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
  RTKERNELS_WGMMA(T, name, 256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

template <int>
struct Columns {};
RTKERNELS_WGMMAS(bf16, "bf16")
RTKERNELS_WGMMAS(fp16, "f16")

template <bool kTransposed>
__device__ void wgmma_instruction(fp8, Columns<128>, float* sum, const u32 (&a)[4], u64 b, bool add) {
  static_assert(!kTransposed);
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" RTKERNELS_64_OPERANDS
               "}, {%64, %65, %66, %67}, %68, p, 1, 1; }"
               : RTKERNELS_SUM64(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)));
}
// clang-format on

// sum[64 x kN] (+)= a[64 x 16] b[16 x kN], for a kN that is listed above. Warp w of the warpgroup holds rows 16 w
// to 16 w + 15 of `sum`, each 8 columns laid out as in mma(). `a` is such rows in registers, or a descriptor. `b` lies
// in shared memory as kN rows of 16, as keys do, or if kTransposed, as 16 rows of kN, as values do.
// fp8 has 32 terms in the same bytes, and its sums keep only about 14 bits.
template <class T, int kN, bool kTransposed, class A>
__device__ void wgmma(float* sum, const A& a, u64 b, bool add = true) {
  wgmma_instruction<kTransposed>(T{}, Columns<kN>{}, sum, a, b, add);
}

}  // namespace rtkernels

#endif
