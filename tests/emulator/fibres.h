// Runs a grid, block after block. Each thread is a fibre, which runs until it has to wait. Fibres take turns in a
// shuffled order, warps are held up at random, and copies land late, so a missing wait gives wrong results.
// The blocks of a cluster take turns too, each running until it can do no more without the others.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

namespace emulator {

using rtkernels::dynamic_shared;

struct Barrier {
  int expected = 0, arrived = 0, generation = 0;
  int bytes = 0;  // announced, and yet to land

  void release_if_complete() {
    if (arrived > 0 && arrived == expected && bytes == 0) arrived = 0, ++generation;
  }

  void arrive(int count = 1) { arrived += count, release_if_complete(); }
};

// 16 bytes on their way to shared memory, or zeros. Until they land, their place holds NaN.
struct Copy {
  unsigned to;
  char bytes[16] = {};

  Copy(unsigned to, const void* from) : to(to) {
    if (from) std::memcpy(bytes, from, 16);
    std::memset(dynamic_shared + to, 0xff, 16);
  }
};

struct Fibre {
  jmp_buf resume;
  ucontext_t start;
  bool started, finished, has_multiplied;
  Barrier* waits_at;
  int generation, collectives;
  std::vector<Copy> copies;  // all that it has started
  std::vector<size_t> group_ends;
  size_t landed;
  long fenced;  // when it last ran a proxy fence
};

// Who last wrote 16 bytes of shared memory, where that was by cp.async or stmatrix. Otherwise `when` is 0.
struct Write {
  int thread;
  long when;
};

constexpr int kStackBytes = 64 << 10, kMostRanks = 16;
static std::vector<Fibre> fibres(1024);
static std::unique_ptr<char[]> stacks[kMostRanks];
static Barrier block_barrier, cluster_barrier, warp_barriers[32], named_barriers[16];
static std::map<const void*, Barrier> shared_barriers;
static std::vector<std::function<void()>> in_flight;  // what the copy engines have yet to finish
static Write writes[sizeof(dynamic_shared) / 16];
static long now;
static jmp_buf scheduler;
static int current, rank;
static const char* problem;
static std::function<void()> kernel;

inline Fibre& self() { return fibres[current]; }

// Only in a fibre.
inline void require(bool right, const char* otherwise) {
  if (!right) problem = otherwise, _longjmp(scheduler, 1);
}

inline void land(const Copy& copy, Write by) {
  std::memcpy(dynamic_shared + copy.to, copy.bytes, 16);
  writes[copy.to / 16] = by;
}

inline void land_copies(int thread, size_t end) {
  for (Fibre& fibre = fibres[thread]; fibre.landed < end;) land(fibre.copies[fibre.landed++], {thread, ++now});
}

inline void wait(Barrier& barrier, int arrivals = 1) {
  self().waits_at = &barrier;
  self().generation = barrier.generation;
  barrier.arrive(arrivals);
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

inline void fibre_main() {
  kernel();
  require(self().landed == self().copies.size(), "a thread ended before its copies");
  self().finished = true;
  for (Barrier* barrier : {&block_barrier, &warp_barriers[current / 32]}) {
    --barrier->expected;
    barrier->release_if_complete();
  }
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void switch_to(int thread) {
  Fibre& fibre = fibres[current = thread];
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / (blockDim.x * blockDim.y)};
  if (_setjmp(scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  getcontext(&fibre.start);
  fibre.start.uc_stack = {&stacks[rank][thread * kStackBytes], 0, kStackBytes};
  makecontext(&fibre.start, fibre_main, 0);
  setcontext(&fibre.start);
}

// Gives a turn to each thread that can run, except in the warps that are `held`. False if there was none.
inline bool run_round(const std::vector<int>& order, unsigned held) {
  bool progress = false;
  for (int thread : order) {
    const Fibre& fibre = fibres[thread];
    if (held >> thread / 32 & 1 || fibre.finished) continue;
    if (fibre.started && fibre.waits_at->generation == fibre.generation) continue;
    switch_to(thread);
    if (problem) return true;
    progress = true;
  }
  return progress;
}

inline void finish_some_copies(std::minstd_rand& random) {
  std::shuffle(in_flight.begin(), in_flight.end(), random);
  for (const size_t left = random() % in_flight.size(); in_flight.size() > left; in_flight.pop_back())
    in_flight.back()();
}

inline void start_block(unsigned shared_bytes) {
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  if (!stacks[rank]) stacks[rank].reset(new char[1024 * kStackBytes]);
  std::memset(dynamic_shared, 0xff, shared_bytes);  // NaN, in every format
  std::memset(dynamic_shared + shared_bytes, 0xc7, 4096);
  std::fill_n(writes, shared_bytes / 16, Write());
  block_barrier = {threads};
  for (int warp = 0; warp < 32; ++warp) warp_barriers[warp] = {std::clamp(threads - 32 * warp, 0, 32)};
  std::ranges::fill(named_barriers, Barrier());
  in_flight.clear();
  fibres.resize(std::max<size_t>(threads, fibres.size()));
  for (Fibre& fibre : std::span(fibres).first(threads)) {
    fibre.started = fibre.finished = fibre.has_multiplied = fibre.collectives = fibre.landed = 0;
    fibre.copies.clear(), fibre.group_ends.clear();
  }
}

// To its end, or until all its threads wait for what it can't bring about itself.
inline void run_block(std::minstd_rand& random) {
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  std::vector<int> order(threads);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);

  // The held warps stand still until all others have gone as far as they can.
  const auto some_warps = [&] { return random() & 1 ? 1u << random() % ((threads + 31) / 32) : 0; };
  for (unsigned held = some_warps(); block_barrier.expected > 0 && !problem;) {
    if (random() & 1) std::reverse(order.begin(), order.end());
    if (run_round(order, held)) continue;
    if (!in_flight.empty() && (!held || random() & 1)) {
      finish_some_copies(random);
    } else if (run_round(order, 0)) {
      held = some_warps();
    } else if (in_flight.empty()) {
      return;
    }
  }
  const bool met = std::ranges::all_of(named_barriers, [](const Barrier& barrier) { return barrier.arrived == 0; });
  if (!problem && !(met && in_flight.empty())) problem = "a block ended before its copies, or with a barrier half met";
}

// What a block leaves behind while another of its cluster runs.
struct Parked {
  std::vector<Fibre> fibres;
  std::vector<unsigned char> shared;
  std::vector<Write> writes;
  std::map<const void*, Barrier> shared_barriers;
  Barrier block_barrier, warp_barriers[32], named_barriers[16];
  std::vector<std::function<void()>> mail;  // what the others have done to it since its last turn
  int at_cluster_barrier = 0;
  bool alive = false;

  void swap(unsigned shared_bytes) {
    shared.resize(shared_bytes + 4096), writes.resize(shared_bytes / 16);
    std::swap_ranges(shared.begin(), shared.end(), dynamic_shared);
    std::swap_ranges(writes.begin(), writes.end(), emulator::writes);
    fibres.swap(emulator::fibres), shared_barriers.swap(emulator::shared_barriers);
    std::swap(block_barrier, emulator::block_barrier);
    std::swap(warp_barriers, emulator::warp_barriers), std::swap(named_barriers, emulator::named_barriers);
  }
};

static Parked parked[kMostRanks];

inline const unsigned char* shared_memory_of(int other) {
  require(other == rank || parked[other].alive, "a block of the cluster was read before it began, or after it ended");
  return other == rank ? dynamic_shared : parked[other].shared.data();
}

// Runs `work` with the shared memory of block `to` in place, before any of its threads goes on.
inline void send(int to, std::function<void()> work) {
  require(to == rank || parked[to].alive, "a block of the cluster was written before it began, or after it ended");
  to == rank ? work() : parked[to].mail.push_back(work);
}

// Along one `axis` of blockIdx, from its present value on.
inline void run_cluster(unsigned& axis, int ranks, unsigned shared_bytes, std::minstd_rand& random) {
  const unsigned first = axis;
  std::vector<int> left(ranks);
  std::iota(left.begin(), left.end(), 0);
  for (Parked& block : parked) block.mail.clear(), block.at_cluster_barrier = 0, block.alive = false;
  for (int turn = 0, phase = 0; !left.empty() && !problem; ++turn) {
    std::shuffle(left.begin(), left.end(), random);
    bool all_met = true;
    for (const int next : left) {
      axis = first + (rank = next);
      cluster_barrier = {-1, parked[rank].at_cluster_barrier, phase};  // only this loop releases it
      if (ranks > 1) parked[rank].swap(shared_bytes);
      if (turn == 0) start_block(shared_bytes);
      for (const auto& work : parked[rank].mail) work();
      parked[rank].mail.clear();
      if (!problem) run_block(random);
      parked[rank].at_cluster_barrier = cluster_barrier.arrived;
      all_met &= cluster_barrier.arrived == block_barrier.expected;
      parked[rank].alive = block_barrier.expected > 0 && !problem;
      const unsigned char* guard = dynamic_shared + shared_bytes;
      if (std::count(guard, guard + 4096, 0xc7) != 4096) problem = "a write went past the end of shared memory";
      if (ranks > 1) parked[rank].swap(shared_bytes);
    }
    std::erase_if(left, [](int one) { return !parked[one].alive; });
    if (problem || std::ranges::any_of(left, [](int one) { return !parked[one].mail.empty(); })) continue;
    if (!all_met) problem = "the block deadlocked";
    for (Parked& block : parked) block.at_cluster_barrier = 0;
    ++phase;
  }
  axis = first;
}

// Returns what went wrong, or null.
template <class... A>
const char* launch(void (*entry)(A...), const unsigned* geometry, void** arguments) {
  static std::minstd_rand random;
  gridDim = {geometry[0], geometry[1], geometry[2]};
  blockDim = {geometry[3], geometry[4], geometry[5]};
  problem = nullptr;
  kernel = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      entry(*static_cast<A*>(arguments[I])...);
    }(std::index_sequence_for<A...>());
  };
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y += geometry[8]) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x += geometry[7]) {
        run_cluster(geometry[7] > 1 ? blockIdx.x : blockIdx.y, geometry[7] * geometry[8], geometry[6], random);
        if (problem) return problem;
      }
    }
  }
  return nullptr;
}

}  // namespace emulator
