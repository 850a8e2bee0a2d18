// Warpgroup matrix products. Their results appear only at the wait, and from the commit until then their operands in
// shared memory must not change. Descriptors are decoded here from their bits, apart from the kernels' own tile types.
#pragma once

namespace emulator {

// sum[64 x columns] (+)= a[64 x 16] b, as one thread sees it. In fp8, each of the 16 is a pair of values.
struct Product {
  float* sum;
  int columns;
  const unsigned* a_registers;  // or null, and then `a` describes it
  unsigned long long a, b;
  bool b_is_transposed, add;
  int parts;
  float (*to_float)(unsigned);
};

// A warp's products from one commit to the next, by lane.
struct Batch {
  std::vector<Product> products[32];
  std::vector<unsigned short> operands_at_commit;
};

// These outlast a block's turn.
static std::vector<Product> uncommitted[kMostRanks][1024];
static std::vector<Batch> batches[kMostRanks][32];

// Appends rows [first, end) of an operand, 16 values each. In memory these are columns, if it `is_transposed`.
inline void read_operand(std::vector<unsigned short>& to, unsigned long long descriptor, int first, int end,
                         bool is_transposed) {
  const auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) << 4; };
  const unsigned start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  require(mode == 1 || (mode == 0 && !is_transposed), "this operand layout isn't emulated");
  const size_t base = to.size();
  to.resize(base + 16 * (end - first));
  for (int row = first; row < end; row += is_transposed ? 8 : 1) {
    for (int k = 0; k < 16; k += is_transposed ? 1 : 8) {
      const unsigned at = is_transposed
                              ? swizzled(start + row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128)
                          : mode == 1 ? swizzled(start + row / 8 * stride + row % 8 * 128 + k * 2)
                                      : start + row / 8 * stride + row % 8 * 16 + k / 8 * leading;
      const Write& write = writes[at / 16];
      require(write.when <= std::max(self().fenced, fibres[write.thread].fenced), "a wgmma lacks a proxy fence");
      const auto* from = reinterpret_cast<const unsigned short*>(dynamic_shared + at);
      unsigned short* place = &to[base + 16 * (row - first) + k];
      for (int i = 0; i < 8; ++i) place[is_transposed ? 16 * i : i] = from[i];
    }
  }
}

// For each product in turn: this warp's rows of `a` if they are in shared memory, and then `b`.
inline std::vector<unsigned short> read_operands(const Batch& batch) {
  std::vector<unsigned short> all;
  const int row = current / 32 % 4 * 16;
  for (const Product& product : batch.products[0]) {
    if (!product.a_registers) read_operand(all, product.a, row, row + 16, false);
    read_operand(all, product.b, 0, product.columns, product.b_is_transposed);
  }
  return all;
}

// Lane 0 works for its whole warp.
inline void multiply(const Batch& batch) {
  const std::vector<unsigned short> operands = read_operands(batch);
  require(operands == batch.operands_at_commit, "a wgmma's operand changed while it ran");
  const unsigned short* next = operands.data();
  for (size_t index = 0; index < batch.products[0].size(); ++index) {
    const Product& product = batch.products[0][index];
    float a[16][2][16];
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
        const unsigned* held = batch.products[row % 8 * 4 + k % 8 / 2][index].a_registers;
        const unsigned bits = held ? held[row / 8 + k / 8 * 2] >> k % 2 * 16 : *next++;
        for (int part = 0; part < product.parts; ++part) a[k][part][row] = product.to_float(bits >> 8 * part);
      }
    }
    for (int column = 0; column < product.columns; ++column) {
      float dots[16] = {};
      for (int k = 0; k < 16; ++k, ++next) {
        for (int part = 0; part < product.parts; ++part) {
          const float b = product.to_float(*next >> 8 * part);
          for (int row = 0; row < 16; ++row) dots[row] += a[k][part][row] * b;
        }
      }
      for (int row = 0; row < 16; ++row) {
        float* held = batch.products[row % 8 * 4 + column % 8 / 2][index].sum;
        float& sum = held[column / 8 * 4 + row / 8 * 2 + column % 2];
        sum = (product.add ? sum : 0) + dots[row];
      }
    }
  }
}

template <class Work>
void once_a_warp(Work work) {
  __syncwarp();
  if (lane() == 0) work();
  __syncwarp();
}

inline void commit_batch() {
  Batch& batch = batches[rank][current / 32].emplace_back();
  for (int lane = 0; lane < 32; ++lane) batch.products[lane].swap(uncommitted[rank][current + lane]);
  batch.operands_at_commit = read_operands(batch);
}

template <size_t kLeft>
void finish_batches() {
  for (auto& queue = batches[rank][current / 32]; queue.size() > kLeft; queue.erase(queue.begin())) multiply(queue[0]);
}

}  // namespace emulator

namespace rtkernels {

template <class T>
float first_of(unsigned bits) {
  if constexpr (sizeof(T) == 1)
    return fp16::low(T::widen(bits).x) * T::kWidenedUnit;
  else
    return T::low(bits);
}

inline void pin(auto&) {}

inline void wgmma_begin(auto&...) {
  emulator::uncommitted[emulator::rank][emulator::current].clear();
  if (!std::exchange(emulator::self().has_multiplied, true) && emulator::lane() == 0)
    emulator::batches[emulator::rank][emulator::current / 32].clear();  // those of a launch that failed
}

inline void wgmma_commit() { emulator::once_a_warp(emulator::commit_batch); }
inline void wgmma_wait(auto&...) { emulator::once_a_warp(emulator::finish_batches<0>); }
inline void wgmma_wait_for_earlier() { emulator::once_a_warp(emulator::finish_batches<1>); }

template <class T, int kN, bool kTransposed>
void wgmma(float* sum, const unsigned (&a)[4], unsigned long long b, bool add = true) {
  emulator::uncommitted[emulator::rank][emulator::current].push_back(
      {sum, kN, a, 0, b, kTransposed, add, 2 / sizeof(T), first_of<T>});
}

template <class T, int kN, bool kTransposed>
void wgmma(float* sum, unsigned long long a, unsigned long long b, bool add = true) {
  emulator::uncommitted[emulator::rank][emulator::current].push_back(
      {sum, kN, nullptr, a, b, kTransposed, add, 2 / sizeof(T), first_of<T>});
}

}  // namespace rtkernels
