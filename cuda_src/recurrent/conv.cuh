// A short causal convolution, with one filter for each channel, over a tree or a text.
//
//   in      x [B, N, 8 pieces]; a dense weight [8 pieces, taps], for 2 to 8 taps;
//           tail [slots, taps - 1, 8 pieces], a text's last inputs, oldest first. A node's inputs are its own, its
//           ancestors', and then the tail's.
//   out     conv: [B, N, 8 pieces], rounded before the activation and after it. Nodes past a request's count get zeros.
//           shift_tail: the tail after a text or a path.
//   launch  a thread for each piece: grid (N or 1, pieces / kThreads, B)
//   bad     a parent or a path's node that is out of range is clamped
//   PDL     see requests.cuh. Before its wait it reads the slot, only to have L2 fetch the tail, as it does the weights
#pragma once

#include "../layers/activations.cuh"
#include "../layers/piece.cuh"
#include "requests.cuh"

namespace rtkernels::recurrent {

using layers::kPiece, layers::Packed, layers::Piece;

template <class T>
struct Conv {
  Array<const T> x, weight, bias;  // bias may be null
  Array<T> tail, out;
  Array<const int> parents;  // null for a text
  Requests requests;
  int pieces, taps, silu;
};

constexpr int kMostTaps = 8;

// The rows of a request's tail and of its x count as one, those of the tail from -1 back.
template <class T>
__device__ Piece<T> input(const Conv<T>& args, int request, i64 slot, int source, int piece) {
  return Piece<T>::load(source >= 0 ? args.x.at(request, source) : args.tail.at(slot, args.taps - 1 + source), piece);
}

template <int kTaps, class T>
__device__ void convolve(const Conv<T>& args, int request, int node, int piece, float (&sums)[kPiece]) {
  const auto weights = Packed<T, kPiece * kTaps>::load(args.weight.data, piece);
  const i64 slot = args.requests.slots(request);
  Piece<T> inputs[kTaps];
#pragma unroll
  for (int tap = kTaps - 1, source = node; tap >= 0; --tap) {
    inputs[tap] = input(args, request, slot, source, piece);
    source = source > 0 && args.parents.data ? clamp(args.parents.at(request)[source], 0, source - 1) : source - 1;
  }
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
#pragma unroll
    for (int tap = kTaps - 1; tap >= 0; --tap) sums[i] = fmaf(inputs[tap][i], weights[i * kTaps + tap], sums[i]);
    sums[i] += args.bias.data ? T::low(args.bias.at(piece * kPiece + i)->bits) : 0;
  }
}

template <class T, int kTaps, int kThreads>
__global__ void __launch_bounds__(kThreads, 1) conv(const __grid_constant__ Conv<T> args) {
  const int node = blockIdx.x, piece = blockIdx.y * kThreads + threadIdx.x, request = blockIdx.z;
  if (node == 0 && piece < args.pieces) {
    const u32 slot = args.requests.slots.peek(request, 0);  // lint: allow
    for (int tap = 0; tap < kTaps; ++tap) {
      layers::prefetch_to_l2(args.weight.data + (piece * kTaps + tap) * kPiece);
      if (tap && slot < args.requests.slot_count) layers::prefetch_to_l2(args.tail.at(slot, tap - 1) + piece * kPiece);
    }
  }
  pdl_wait();
  pdl_trigger();
  if (piece >= args.pieces) return;

  float sums[kPiece] = {};
  if (node < args.requests.count(request)) convolve<kTaps>(args, request, node, piece, sums);
  if (args.silu) {
    const auto rounded = Piece<T>::round(sums);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sums[i] = layers::activate<layers::kSilu>(rounded[i]);
  }
  Piece<T>::round(sums).store(args.out.at(request, node), piece);
}

template <class T>
__device__ void shift(const Conv<T>& args, int request, int piece) {
  const i64 slot = args.requests.slots(request);
  const int count = args.requests.count(request), kept = args.taps - 1;
  if (piece >= args.pieces || count == 0) return;
  Piece<T> inputs[kMostTaps - 1] = {};
#pragma unroll
  for (int place = 0; place < kMostTaps - 1; ++place) {
    const int step = count - kept + place;
    if (place < kept)
      inputs[place] = input(args, request, slot, step >= 0 ? args.requests.node(request, step) : step, piece);
  }
#pragma unroll
  for (int place = 0; place < kMostTaps - 1; ++place)
    if (place < kept) inputs[place].store(args.tail.at(slot, place), piece);
}

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads) shift_tail(const __grid_constant__ Conv<T> args) {
  args.requests.begin();
  shift(args, blockIdx.z, blockIdx.y * kThreads + threadIdx.x);  // lint: allow
  args.requests.end();
}

}  // namespace rtkernels::recurrent
