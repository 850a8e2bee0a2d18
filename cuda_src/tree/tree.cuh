// The Tree in global memory, and how a block writes one out.
#pragma once

#include "../common/warp.cuh"

namespace rtkernels::tree {

constexpr int kMaxDepth = 64;

// Bits of Tree::status. rtkernels/reference/tree.py has the same values.
enum Status : int {
  kNotANumber = 1,
  kPositive = 2,
  kUnsorted = 4,
  kBadCount = 8,
  kBadParent = 16,
  kTooDeep = 32,
  kBadToken = 64,
};

struct Tree {
  Array<int> tokens, parents, depths;
  Array<float> scores;
  Array<int> first_child, next_sibling;
  Array<u32> mask;
  Array<int> sizes, status;
};

// A tree's shape, in shared memory. -1 is "none".
template <int kNodes>
struct Links {
  i16 parent[kNodes], first_child[kNodes], next_sibling[kNodes];

  template <int kThreads>
  __device__ void clear(int nodes) {
    block_for<kThreads>(0, nodes, [&](int i) { parent[i] = first_child[i] = next_sibling[i] = -1; });
  }
};

// Writes one request's tree: first `node` for each node in use, from any thread, then `small_mask` and `finish`
// from all.
struct TreeWriter {
  const Tree& tree;
  int request;
  int nodes;
  int& status;  // in shared memory

  __device__ void node(int i, i64 token, int depth, float score) const {
    if (token != int(token)) atomicOr(&status, kBadToken);
    tree.tokens.at(request)[i] = token;
    tree.depths.at(request)[i] = depth;
    tree.scores.at(request)[i] = score;
  }

  __device__ void links(int i, int parent, int first_child, int next_sibling) const {
    tree.parents.at(request)[i] = parent;
    tree.first_child.at(request)[i] = first_child;
    tree.next_sibling.at(request)[i] = next_sibling;
  }

  __device__ void totals(int size) const {
    *tree.sizes.at(request) = size;
    *tree.status.at(request) = status;
  }

  // A small mask needs only the parents, so it can be made while the rest of the tree is.
  template <int kThreads, int kNodes>
  __device__ void small_mask(const Links<kNodes>& shape, int size) const {
    const int i = threadIdx.x / 4, word = threadIdx.x % 4;
    if (mask_is_small<kThreads>() && i < nodes && 32 * word < nodes) mask_word(shape, size, i, word);
  }

  // `shape` must be complete and visible. `tile` is shared memory that nothing else needs any more.
  template <int kThreads, int kNodes, int kTileWords>
  __device__ void finish(const Links<kNodes>& shape, int size, u32 (&tile)[kTileWords]) const {
    if (threadIdx.x == 0) totals(size);
    block_for_from_last<kThreads>(nodes, [&](int i) {
      if (i >= size) node(i, 0, 0, -infinity());
      links(i, shape.parent[i], shape.first_child[i], shape.next_sibling[i]);
    });
    if (!mask_is_small<kThreads>()) mask_through_tile<kThreads>(shape, size, ceil_div(nodes, 32), tile, kTileWords);
  }

 private:
  template <int kThreads>
  __device__ bool mask_is_small() const {
    return nodes <= min(kThreads / 4, 4 * 32);
  }

  // The walks below go four steps at a time, as a branch costs more than a step. They treat the root as its own parent.
  template <int kNodes>
  __device__ void mask_word(const Links<kNodes>& links, int size, int i, int word) const {
    u32 bits = word == 0;
#pragma unroll 1
    for (int at = i; at > 0;) {
#pragma unroll
      for (int step = 0; step < 4; ++step, at = max(int(links.parent[at]), 0))
        bits |= u32(at >> 5 == word) << (at & 31);
    }
    tree.mask.at(request, i)[word] = i < size ? bits : 0;
  }

  // Ancestors come in descending order, so each word is finished before the next is begun. `row` is zeroed.
  template <int kNodes>
  __device__ static void mask_row(u32* row, const Links<kNodes>& links, int i, int size) {
    if (i >= size) return;
    u32 bits = 0;
#pragma unroll 1
    for (int at = i; bits % 2 == 0 || at > 0;) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int above = max(int(links.parent[at]), 0);
        row[at >> 5] = bits |= 1u << (at & 31);
        bits = above >> 5 == at >> 5 ? bits : 0;
        at = above;
      }
    }
  }

  // A thread a row would scatter its stores, so long rows are made in shared memory and copied out side by side.
  template <int kThreads, int kNodes>
  __device__ void mask_through_tile(const Links<kNodes>& links, int size, int words, u32* tile, int tile_words) const {
    const int pitch = words | 1;  // odd, so that a warp's rows start in different banks
    const int rows_a_pass = min(tile_words / pitch, kThreads);
    const u32 reciprocal = 0xffffffffu / words + 1;
    for (int first = 0; first < nodes; first += rows_a_pass) {
      const int rows = min(rows_a_pass, nodes - first);
      if (first > 0) __syncthreads();
#pragma unroll 4
      for (int at = threadIdx.x; at < rows * pitch; at += kThreads) tile[at] = 0;
      __syncthreads();
      if (threadIdx.x < rows) mask_row(tile + threadIdx.x * pitch, links, first + threadIdx.x, size);
      __syncthreads();
      u32* out = tree.mask.at(request, first);
      if (pitch == words && tree.mask.stride[1] == words) {
#pragma unroll 4
        for (int at = threadIdx.x; at < rows * words; at += kThreads) out[at] = tile[at];
        continue;
      }
#pragma unroll 2
      for (int at = threadIdx.x; at < rows * words; at += kThreads) {
        const int row = __umulhi(at, reciprocal), word = at - row * words;
        out[row * tree.mask.stride[1] + word] = tile[row * pitch + word];
      }
    }
  }
};

}  // namespace rtkernels::tree
