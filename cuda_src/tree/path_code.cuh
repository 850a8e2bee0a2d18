// How paths of equal cost are ordered.
#pragma once

#include "../common/types.cuh"

namespace rtkernels::tree {

// A path's ranks in 64 bits that compare as the ranks do. Zero ranks are implied. A rank r > 0 at a level is written
// level / 4 bits after the earlier ones as: a 1, two bits of 3 - level % 4, and r in Elias's gamma code with its unary
// part in ones. That takes at most 4 log2(r + 1) bits. The product of all (r + 1) counts paths that come no later than
// this one, so it is at most 2048 in a tree, and 44 bits are enough. The low five bits hold half the number used.
struct PathCode {
  u64 bits;

  // Ranks from this one on would take the path out of any tree.
  __device__ int rank_limit() const { return 1 << 21 >> (bits & 31); }

  __device__ PathCode child(int level, int rank) const { return rank == 0 ? *this : then(level, rank); }

  // For a rank above 0.
  __device__ PathCode then(int level, int rank) const {
    const int k = 31 - __clz(rank), length = 4 + 2 * k, used = 2 * (bits & 31);
    const u64 gamma = ((1u << k) - 1) << (k + 1) | (rank - (1 << k));
    const u64 field = u64(7 - level % 4) << (2 * k + 1) | gamma;
    return {(bits | field << (64 - level / 4 - used - length)) + length / 2};
  }
};

// What a search knows of one node.
struct Path {
  double cost;
  PathCode code;
  int depth, rank;
};

}  // namespace rtkernels::tree
