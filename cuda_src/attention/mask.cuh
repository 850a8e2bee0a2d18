// The mask policy: which tokens a block must read, and which of those each of its rows sees.
//
// Node i is stored as token prefix + i. It sees the tokens of one range, less the tree's nodes that aren't its
// ancestors. Depth rises with the index along a root path, so a sliding window only moves the start of that range.
#pragma once

#include "../common/warp.cuh"

namespace rtkernels::attention {

// Divides numbers below 2^31 in three instructions. A block's first loads wait for several such divisions.
struct Divisor {
  int value;
  u32 multiplier, shift;  // 2^(31 + shift) / value rounded up, and log2(value) rounded up

  __device__ u32 divide(u32 number) const { return __umulhi(2 * number, multiplier) >> shift; }
};

struct TokenRange {
  int begin, end;

  __device__ bool empty() const { return begin >= end; }
  __device__ bool holds(int token) const { return (begin <= token) & (token < end); }
  __device__ bool covers(int first, int count) const { return (begin <= first) & (first + count <= end); }

  // Bit i says whether it holds token `first` + i.
  __device__ u32 bits(int first) const { return ones_from(begin - first) & ~ones_from(end - first); }

 private:
  __device__ static u32 ones_from(int bit) { return bit >= 32 ? 0 : ~0u << max(bit, 0); }
};

// Bit i of word j says whether a row sees token 32 j + i, counted from some first one.
template <int kWords>
struct alignas(4 * kWords) MaskWords {
  u32 word[kWords];
};

// A node's `path` is its row of the tree's mask, which has depth + 1 bits set.
__device__ inline int depth_on(const u32* path, int node) {
  int depth = -1;
#pragma unroll 1
  for (int word = 0; word <= node / 32; ++word) depth += __popc(path[word]);
  return depth;
}

// The path's node of this depth.
__device__ inline int ancestor_on(const u32* path, int depth) {
  int word = 0;
#pragma unroll 1
  for (; __popc(path[word]) <= depth; ++word) depth -= __popc(path[word]);
  u32 ancestors = path[word];
#pragma unroll 1
  for (; depth > 0; --depth) ancestors &= ancestors - 1;
  return 32 * word + __ffs(ancestors) - 1;
}

constexpr int kMaxDepth = 64, kFarStep = 128;

// MLA has only trees with no window, and its kernels compile the other cases away.
template <class Tiling>
struct Mask {
  Array<const u32> tree;  // [B, nodes, words], as Tree.mask
  int words;              // 0 for a block: it has no tree, and its nodes are a chain
  int window;             // a node at position p sees nothing at or before p - window; 0 for no window
  Divisor chunk;          // but a window's start is rounded down to a multiple of this
  int lookahead;          // how many nodes after its own a node sees: 0, but for a block that isn't causal
  int first_far;          // for exact attention, the first position that has far tokens; else 0

  __device__ int far_from() const { return Tiling::kStrands ? first_far : 0; }
  __device__ bool is_tree() const { return !Tiling::kGrouped || words != 0; }
  __device__ bool has_window() const { return Tiling::kGrouped && window != 0; }

  // The first token in the window of a node at this position.
  __device__ int window_start(int position) const {
    return has_window() ? chunk.divide(max(position - window + 1, 0)) * chunk.value : 0;
  }

  __device__ int depth(int request, int node) const {
    return is_tree() ? depth_on(tree.at(request, node), node) : node;
  }

  // Exact attention cuts a node's text in two, at a point that depends only on its position. The *far* tokens, before
  // it, lie in the prefix however deep the node is, so they are stored in order. near.cuh takes the rest.
  __device__ int far_end(int prefix, int depth) const {
    const int position = prefix + (is_tree() ? min(depth, kMaxDepth) : depth);
    return position < far_from() ? 0 : (position - kMaxDepth) & -kFarStep;
  }

  // One past the last token that a node of a tree of `size` can see.
  __device__ int sight_end(int prefix, int size, int node) const {
    return prefix + min(node + 1 + (Tiling::kGrouped ? lookahead : 0), size);
  }

  // Holds every token that any node from `first` to `last` sees. In a tree, a node's depth is from 0 to its index.
  __device__ TokenRange seen_by_any(int prefix, int size, int first, int last) const {
    const int end = far_from() ? far_end(prefix, last) : sight_end(prefix, size, last);
    return {window_start(is_tree() ? prefix : prefix + first), end};
  }

  // Tokens that all those nodes see. A tile within them needs no mask.
  __device__ TokenRange seen_by_all(int prefix, int size, int first, int last) const {
    const int end = is_tree() ? prefix : sight_end(prefix, size, first);
    return {window_start(prefix + last), far_from() ? far_end(prefix, is_tree() ? 0 : first) : end};
  }

  // The first token that a node sees, where there is a window.
  __device__ int first_token(int request, int prefix, int node) const {
    const int start = window_start(prefix + depth(request, node));
    return is_tree() && start > prefix ? prefix + ancestor_on(tree.at(request, node), start - prefix) : start;
  }

  // Which tokens a node whose range is `sight` sees, from `first` on.
  template <int kWords>
  __device__ MaskWords<kWords> visible(int request, int prefix, int node, TokenRange sight, int first) const {
    // The prefix's ones and then the node's row of the tree's mask are one string of bits. Load the words in question.
    const u32* path = tree.at(request, node);
    const int first_node = first - prefix, first_word = first_node >> 5, stored = sight.empty() ? 0 : words;
    u32 string[kWords + 1];
#pragma unroll
    for (int i = 0; i <= kWords; ++i) string[i] = u32(first_word + i) < stored ? path[first_word + i] : ~0u;

    MaskWords<kWords> seen;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      seen.word[i] = u32((u64(string[i + 1]) << 32 | string[i]) >> (first_node & 31)) & sight.bits(first + 32 * i);
    }
    return seen;
  }
};

}  // namespace rtkernels::attention
