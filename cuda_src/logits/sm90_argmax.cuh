// sm90_argmax: sample_tokens at temperature 0, in one launch and with no scratch.
//
//   in      logits [requests, middle, inner, vocab]
//   out     tokens [requests, middle, inner]
//   launch  a cluster of kBlocks blocks of kThreads for each row, kSharedBytes of shared memory
//   ties    go to the lower token id
//   bad     NaN counts as -inf, and a row with nothing above that gives token 0
//   PDL     touches no global memory before its wait, and lets no kernel start before its stores
#pragma once

#include <rtkernels/pdl.cuh>

#include "argmax.cuh"

namespace rtkernels::logits {

// Every warp of a cluster posts its winner to the first block's shared memory, where a barrier counts the bytes.
template <int kWarps>
class Mailbox {
 public:
  struct Storage {
    Winner winners[kWarps];
    u64 barrier;
  };

  // By all threads of the cluster.
  __device__ Mailbox(Storage& storage, int warp)
      : storage(storage), slot(in_first_block(storage.winners + warp)), barrier(in_first_block(&storage.barrier)) {
    const bool owns = warp == 0 && lane_id() == 0;
    const u32 own = address(&storage.barrier);
    if (owns) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(own) : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    if (owns) {
      asm volatile("mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;" ::"r"(own),
                   "n"(sizeof(storage.winners))
                   : "memory");
    }
  }

  // By each warp, once.
  __device__ void post(Winner winner) const {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    if (lane_id() > 0) return;
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(slot),
                 "r"(winner.key), "r"(winner.token), "r"(barrier)
                 : "memory");
  }

  // By a warp of the first block: the best of `best` and all that were posted. Other blocks wrote those, and st.async
  // releases at the cluster's scope, so the wait must acquire at that scope too.
  __device__ Winner collect(Winner best) const {
    for (u32 done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address(&storage.barrier))
          : "memory");
    }
#pragma unroll
    for (int first = 0; first < kWarps; first += kWarp) {
      best = best.against(storage.winners[(first + lane_id()) % kWarps]);
    }
    return best.of_warp();
  }

 private:
  __device__ static u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

  __device__ static u32 in_first_block(const void* shared) {
    u32 mapped;
    asm volatile("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(mapped) : "r"(address(shared)));
    return mapped;
  }

  Storage& storage;
  u32 slot, barrier;
};

template <class T, int kBlocks, int kThreads, int kLoads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads) __cluster_dims__(kBlocks, 1, 1)
    sm90_argmax(Array<const T> logits, Axes axes, Array<int> tokens) {
  constexpr int kStep = kBlocks * kThreads * kPack;
  using Mail = Mailbox<kBlocks * kThreads / kWarp>;
  const u32 thread = blockIdx.x % kBlocks * kThreads + threadIdx.x;
  const Place place = axes.place(blockIdx.x / kBlocks);
  const Row<T> row(place.in(logits), axes.vocab);
  const Mail mailbox(shared_memory<typename Mail::Storage, kSharedBytes>(), thread / kWarp);
  pdl_wait();

  const RowEnds<T> ends(row);
  Argmax<T> argmax(row);
#pragma unroll 1
  for (int token = argmax.first + thread * kPack; token <= argmax.last; token += kLoads * kStep) {
    argmax.template scan<kLoads>(token, kStep);
  }
  mailbox.post(argmax.winner().of_warp());
  if (thread >= kWarp) return;

  int* token = pinned(place.in(tokens));
  const Winner winner = mailbox.collect(ends.winner());
  if (thread == 0) *token = winner.token;
}

}  // namespace rtkernels::logits
