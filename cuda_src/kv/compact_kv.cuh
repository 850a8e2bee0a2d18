// compact_kv: moves token prefix + path[j] to prefix + j, in every cache, as if all sources were read first.
//
//   in      counts, prefix_lens [B]; path [B, path_length]; the block table; up to kCaches caches
//   out     new_lens [B], if `write_lens`
//   launch  a block of kThreads for each cache and request: caches x B blocks, kSharedBytes of shared memory
//   bad     a count is clamped to [0, path_length]. A move from or to a token that has no page in the cache is skipped
//   PDL     touches no global memory before its wait. The lengths are metadata, so what writes them doesn't trigger
//
// Thread j looks up move j. Then the block splits into a team for each move, and all teams cross their rows together:
// load, barrier, store. A byte only ever moves to the same column of another row, so that one barrier orders every
// read before the write that could spoil it, whatever the path.
//
// Every block of a request reads its length, and blocks can't wait for each other. So where new_lens is prefix_lens
// itself, `advance_lengths` writes it in a launch of its own.
#pragma once

#include <rtkernels/pdl.cuh>

#include "pages.cuh"

namespace rtkernels::kv {

constexpr int kMaxPath = 65;

// A token is `runs` dense runs of bytes, and in an fp8 index cache also a scale.
struct Cache {
  Array<u8> bytes;  // [pages, page_size, runs, run_bytes]
  int pages, runs, run_bytes;
  int scales_at;  // where in a page its scales start; 0 for none

  __device__ i64 row(Place place) const { return place.page * bytes.stride[0] + place.offset * bytes.stride[1]; }
  __device__ u32* scale(Place place) const {
    return reinterpret_cast<u32*>(bytes.at(place.page) + scales_at) + place.offset;
  }

  // Its lowest set bit is the widest access that suits every run.
  __device__ u32 alignment() const {
    return reinterpret_cast<u64>(bytes.data) | bytes.stride[0] | bytes.stride[1] | bytes.stride[2] | run_bytes;
  }
};

template <int kCaches>
struct Caches {
  Cache list[kCaches];
};

// Byte offsets of two rows. Equal ones mean that nothing moves.
struct alignas(16) Move {
  i64 from, to;
};

// One thread's part in a move: it is `member` of a team of `members`. The whole block must call this.
template <class Piece>
__device__ void move_row(const Cache& cache, Move move, int member, int members) {
  constexpr int kHeld = 5;  // so that a team of 16 takes an MLA row in one pass
  const int pieces = cache.run_bytes / sizeof(Piece), mine = move.from == move.to ? 0 : pieces - member;
#pragma unroll 1
  for (int run = 0; run < cache.runs; ++run) {
    const Piece* from = pinned(reinterpret_cast<const Piece*>(cache.bytes.at(0, 0, run) + move.from) + member);
    Piece* to = pinned(reinterpret_cast<Piece*>(cache.bytes.at(0, 0, run) + move.to) + member);
#pragma unroll 1
    for (int first = 0; first < pieces; first += kHeld * members) {
      Piece held[kHeld];
#pragma unroll
      for (int k = 0, i = first; k < kHeld; ++k, i += members) {
        if (i < mine) held[k] = from[i];
      }
      __syncthreads();
#pragma unroll
      for (int k = 0, i = first; k < kHeld; ++k, i += members) {
        if (i < mine) to[i] = held[k];
      }
    }
  }
}

__device__ inline i64 new_length(i64 prefix, int count) { return prefix < 0 ? prefix : u64(prefix) + count; }

template <int kThreads, int kCaches, int kSharedBytes>
__global__ void __launch_bounds__(kThreads)
    compact_kv(Indices counts, Indices path, Indices prefix_lens, BlockTable table, IndexResult new_lens,
               int path_length, bool write_lens, const __grid_constant__ Caches<kCaches> caches) {
  static_assert(kThreads >= 2 * (kMaxPath - 1) && (kThreads & (kThreads - 1)) == 0, "every move needs a team");
  auto& moves = shared_memory<Move[kMaxPath], kSharedBytes>();
  const Cache cache = caches.list[blockIdx.x];
  const int request = blockIdx.y, j = threadIdx.x;
  const IndexRow prefix_len(prefix_lens, request), accepted(counts, request);
  const IndexRow nodes(path, request), pages(table.pages, request);
  pdl_wait();
  if (!write_lens) pdl_trigger();

  const i64 prefix = prefix_len[0], node = nodes.load_if(j < path_length, j);
  const int count = clamp(accepted[0], 0, path_length);
  u32 scale, *scale_to = nullptr;
  if (j < count) {
    const Place from = table.find(pages, prefix, node), to = table.find(pages, prefix, j);
    const bool moved = (node != j) & from.within(cache.pages) & to.within(cache.pages);
    moves[j] = moved ? Move{cache.row(from), cache.row(to)} : Move{};
    if (moved && cache.scales_at) scale = *cache.scale(from), scale_to = cache.scale(to);
  }
  __syncthreads();

  const int team_bits = __clz(max(count, 1) - 1) - __clz(kThreads - 1);
  const int team = j >> team_bits, members = 1 << team_bits, member = j & (members - 1);
  const Move move = team < count ? moves[team] : Move{};
  if (cache.alignment() % 16 == 0) {
    move_row<uint4>(cache, move, member, members);
  } else if (cache.alignment() % 4 == 0) {
    move_row<u32>(cache, move, member, members);
  } else {
    move_row<u8>(cache, move, member, members);
  }
  if (scale_to) *scale_to = scale;
  if (write_lens && blockIdx.x == 0 && j == kThreads - 1) new_lens.store(request, 0, new_length(prefix, count));
}

// A thread for each request.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    advance_lengths(Indices counts, Indices prefix_lens, IndexResult new_lens, int path_length, int batch) {
  const int request = blockIdx.x * kThreads + threadIdx.x;
  const IndexRow prefix_len(prefix_lens, request), accepted(counts, request);
  pdl_wait();
  if (request < batch) new_lens.store(request, 0, new_length(prefix_len[0], clamp(accepted[0], 0, path_length)));
}

}  // namespace rtkernels::kv
