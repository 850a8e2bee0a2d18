// Warpgroup matrix products. Their results appear only at the wait, and from the commit until then their operands in
// shared memory must not change. Descriptors are decoded here from their bits, apart from the kernels' own tile types.
#pragma once

namespace emulator {

// sum[64 x columns] (+)= a[64 x 16] b, as one thread sees it.
struct Product {
  float* sum;
  int columns;
  const unsigned* a_registers;  // or null, and then `a` describes it
  unsigned long long a, b;
  bool b_is_transposed, add;
  float (*to_float)(unsigned);
};

static std::vector<Product> products[1024];
static std::vector<unsigned short> operands_at_commit[32];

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
inline std::vector<unsigned short> read_operands() {
  std::vector<unsigned short> all;
  const int row = current / 32 % 4 * 16;
  for (const Product& product : products[current]) {
    if (!product.a_registers) read_operand(all, product.a, row, row + 16, false);
    read_operand(all, product.b, 0, product.columns, product.b_is_transposed);
  }
  return all;
}

// Lane 0 works for its whole warp.
inline void multiply() {
  const std::vector<unsigned short> operands = read_operands();
  require(operands == operands_at_commit[current / 32], "a wgmma's operand changed while it ran");
  const unsigned short* next = operands.data();
  for (size_t index = 0; index < products[current].size(); ++index) {
    const Product& product = products[current][index];
    float a[16][16];
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
        const unsigned* held = products[current + row % 8 * 4 + k % 8 / 2][index].a_registers;
        a[k][row] = product.to_float(held ? held[row / 8 + k / 8 * 2] >> k % 2 * 16 : *next++);
      }
    }
    for (int column = 0; column < product.columns; ++column) {
      float dots[16] = {};
      for (int k = 0; k < 16; ++k) {
        const float b = product.to_float(*next++);
        for (int row = 0; row < 16; ++row) dots[row] += a[k][row] * b;
      }
      for (int row = 0; row < 16; ++row) {
        float* held = products[current + row % 8 * 4 + column % 8 / 2][index].sum;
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

}  // namespace emulator

namespace rtkernels {

inline void pin(auto&) {}

inline void wgmma_begin(auto&...) { emulator::products[emulator::current].clear(); }

inline void wgmma_commit() {
  emulator::once_a_warp([] { emulator::operands_at_commit[emulator::current / 32] = emulator::read_operands(); });
}

inline void wgmma_wait(auto&...) { emulator::once_a_warp(emulator::multiply); }

template <class T, int kN, bool kTransposed>
void wgmma(float* sum, const unsigned (&a)[4], unsigned long long b, bool add = true) {
  emulator::products[emulator::current].push_back({sum, kN, a, 0, b, kTransposed, add, T::low});
}

template <class T, int kN, bool kTransposed>
void wgmma(float* sum, unsigned long long a, unsigned long long b, bool add = true) {
  emulator::products[emulator::current].push_back({sum, kN, nullptr, a, b, kTransposed, add, T::low});
}

}  // namespace rtkernels
