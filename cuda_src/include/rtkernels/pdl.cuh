// Programmatic dependent launch (PDL), for the library's kernels and for yours: #include <rtkernels/pdl.cuh>
//
// A kernel launched with pdl=True may start while the one before it in the stream still runs. It must touch no global
// memory before pdl_wait(). Don't read such memory through `const __restrict__` pointers or __ldg either: the
// assembler may hoist those loads above the wait. Before sm_90 both calls are nothing, and the launch is ordinary.
//
// Not every library keeps that rule. Some read metadata before their wait: positions, slots, lengths, tokens, trees.
// They count on its writer being an ordinary kernel, which lets nothing start until it has ended. So:
//   - A kernel that writes metadata never calls pdl_trigger().
//   - Any other calls it only after pdl_wait(), or what follows it could overtake such a writer.
#pragma once

namespace rtkernels {

// Blocks until the grid before this one has finished and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next grid be scheduled. It publishes nothing: that grid sees this one's stores only after its own wait.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace rtkernels
