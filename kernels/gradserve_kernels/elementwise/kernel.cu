// Runs the bytecode that __init__.py describes. A thread takes packets of four elements through
// each instruction together, which makes decoding it cheap beside the memory traffic.
//
// opcodes.py puts the opcodes, and a list of CASEs for each form of op, in front of this file.
//
// With IS_COMPLETE a kernel has every op and dtype. Without it, it has only the common ones, so that
// the others cost those no registers.
#include "../../elementwise/random.cuh"
#include "../../elementwise/special.cuh"
#include "grid.cuh"
#include "team.cuh"

constexpr int MOST_OPERANDS = 8, MOST_WORDS = 64;
constexpr int PACKET = 4;

enum Type {
  FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, COMPLEX64, COMPLEX128, MASK, INT8,
  INT16, UINT8, UINT16, UINT32, UINT64,
};
enum Access {
  CONSTANT,
  LITERAL,   // A real number, whose bits stand in place of the operand's address.
  SINGLE,    // One element for all.
  PACKETS,   // A packet is one aligned stretch of memory.
  REPEATED,  // A packet is one element four times.
  SCATTERED,
  SUMMED,  // For the target alone.
};

struct Operand {
  int access, type;
  int64 start;
  int64 constant[2];
  int64 strides[MAX_AXES];
};

// `at` is an operand's number, or the place on the stack of the first of `arity` arguments.
struct alignas(4) Word {
  unsigned char op, at, is_on_stack, arity;
};

struct Bytecode {
  int64 size, rank, length;
  Divisor sizes[MAX_AXES];  // Innermost first.
  Operand target, operands[MOST_OPERANDS];
  Word code[MOST_WORDS];

  __device__ int64 locate(const Operand& operand, int64 index) const {
    int64 offset = operand.start;
    int axis = 0;
#pragma unroll 1
    for (; axis + 1 < int(rank); ++axis) {
      const int64 outer = sizes[axis].divide(index);
      offset += (index - outer * sizes[axis].value) * operand.strides[axis];
      index = outer;
    }
    return offset + index * operand.strides[axis];
  }
};

struct Buffers {
  void *target, *operands[MOST_OPERANDS];
};

// Calls visit with a pointer to the memory as its own type.
template <bool IS_COMPLETE, class Visit>
__device__ void as_typed(int type, void* memory, Visit visit) {
  if constexpr (IS_COMPLETE) switch (type) {
    case INT16: return visit(static_cast<short*>(memory));
    case UINT8: return visit(static_cast<unsigned char*>(memory));
    case UINT16: return visit(static_cast<unsigned short*>(memory));
    case UINT32: return visit(static_cast<unsigned*>(memory));
    case UINT64: return visit(static_cast<uint64*>(memory));
  }
  switch (type) {
    case FLOAT16: return visit(static_cast<float16*>(memory));
    case BFLOAT16: return visit(static_cast<bfloat16*>(memory));
    case FLOAT32: return visit(static_cast<float32*>(memory));
    case FLOAT64: return visit(static_cast<float64*>(memory));
    case INT32: return visit(static_cast<int32*>(memory));
    case INT64: return visit(static_cast<int64*>(memory));
    case COMPLEX64: return visit(static_cast<complex64*>(memory));
    case COMPLEX128: return visit(static_cast<complex128*>(memory));
    // A mask's byte is 0 or 1, so it can be read and written as an int8.
    default: return visit(static_cast<signed char*>(memory));
  }
}

template <class T> struct alignas(sizeof(T) < 4 ? PACKET * sizeof(T) : VECTOR_BYTES) Packet {
  T items[PACKET];
};

#define EACH(i) _Pragma("unroll") for (int i = 0; i < SIZE; ++i)

// A thread's share of a warp's elements, in the type M that they are computed in.
template <class M, bool IS_COMPLETE> struct Machine {
  static constexpr int SIZE = 64 / sizeof(M), STACK_DEPTH = 4;
  const Bytecode& bytecode;
  int64 first;
  // Whether the warp has all its elements.
  bool is_full;

  __device__ int64 index(int i) const { return first + i / PACKET * PACKET * WARP + i % PACKET; }

  __device__ void load(const Operand& operand, void* memory, M (&values)[SIZE]) const {
    if (operand.access <= SINGLE) {
      M constant;
      memcpy(&constant, operand.constant, sizeof(M));
      if (operand.access == LITERAL) memcpy(&constant, &memory, sizeof(M) < 8 ? 4 : 8);
      if (operand.access == SINGLE) constant = read(operand, memory, 0);
      EACH(i) values[i] = constant;
    } else if (operand.access <= REPEATED && is_full) {
      int64 offsets[SIZE / PACKET];
      locate_packets(operand, offsets);
      with_type(operand, memory, [&](auto* typed) {
        if (operand.access == PACKETS) load_packets(typed, offsets, values);
        else EACH(i) values[i] = convert<M>(typed[offsets[i / PACKET]]);
      });
    } else {
      // A loop, through memory: unrolled, this rare path would crowd the common ones' registers.
      M found[SIZE];
#pragma unroll 1
      for (int i = 0; i < SIZE; ++i) found[i] = read(operand, memory, index(i));
      EACH(i) values[i] = found[i];
    }
  }

  __device__ void store(void* memory, const M (&values)[SIZE]) const {
    const Operand& target = bytecode.target;
    if (target.access == PACKETS && is_full) {
      int64 offsets[SIZE / PACKET];
      locate_packets(target, offsets);
      with_type(target, memory, [&](auto* typed) { store_packets(typed, offsets, values); });
    } else {
      M results[SIZE];
      EACH(i) results[i] = values[i];
#pragma unroll 1
      for (int i = 0; i < SIZE; ++i) write(memory, index(i), results[i]);
    }
  }

  __device__ void run(const Buffers& buffers, M (&held)[SIZE]) const {
    // Indexed at run time, so it lies in memory and leaves the registers to the elements.
    M stack[STACK_DEPTH][SIZE];
#pragma unroll 1
    for (int at = 0; at < int(bytecode.length); ++at) {
      const Word word = bytecode.code[at];
      if (word.op == PUSH) {
        EACH(i) stack[word.at][i] = held[i];
      } else if (word.op < FIRST_BINARY) {
        apply_unary(word.op, held);
      } else if (word.op < FIRST_TERNARY) {
        M other[SIZE];
        if (word.is_on_stack) EACH(i) other[i] = stack[word.at][i];
        else load(bytecode.operands[word.at], buffers.operands[word.at], other);
        apply_binary(word.op, held, other);
      } else if (word.op < FIRST_LOOPED) {
        apply_ternary(word.op, stack + word.at, held);
      } else {
        EACH(i) stack[word.at + word.arity - 1][i] = held[i];
        apply_looped(word.op, stack + word.at, word.arity);
        EACH(i) held[i] = stack[word.at][i];
      }
    }
  }

 private:
  template <class Visit>
  __device__ static void with_type(const Operand& operand, void* memory, Visit visit) {
    as_typed<IS_COMPLETE>(operand.type, memory, visit);
  }

  __device__ void locate_packets(const Operand& operand, int64 (&offsets)[SIZE / PACKET]) const {
    if (bytecode.rank == 1) {
      EACH(i) if (i % PACKET == 0) offsets[i / PACKET] = operand.start + index(i);
    } else {
      EACH(i) if (i % PACKET == 0) offsets[i / PACKET] = bytecode.locate(operand, index(i));
    }
  }

  template <class T>
  __device__ static void load_packets(const T* memory, const int64* offsets, M (&values)[SIZE]) {
    Packet<T> packets[SIZE / PACKET];
    EACH(i) if (i % PACKET == 0) {
      packets[i / PACKET] = *reinterpret_cast<const Packet<T>*>(memory + offsets[i / PACKET]);
    }
    EACH(i) values[i] = convert<M>(packets[i / PACKET].items[i % PACKET]);
  }

  template <class T>
  __device__ static void store_packets(T* memory, const int64* offsets, const M (&values)[SIZE]) {
    Packet<T> packet;
    EACH(i) {
      packet.items[i % PACKET] = convert<T>(values[i]);
      if (i % PACKET < PACKET - 1) continue;
      T* place = memory + offsets[i / PACKET];
      if constexpr (sizeof(packet) == VECTOR_BYTES) store_vector(place, packet.items);
      else *reinterpret_cast<Packet<T>*>(place) = packet;
    }
  }

  __device__ M read(const Operand& operand, void* memory, int64 index) const {
    M value{};
    if (index >= bytecode.size) return value;
    const int64 offset = bytecode.locate(operand, index);
    with_type(operand, memory, [&](auto* typed) { value = convert<M>(typed[offset]); });
    return value;
  }

  __device__ void write(void* memory, int64 index, M value) const {
    if (index >= bytecode.size) return;
    const int64 offset = bytecode.locate(bytecode.target, index);
    with_type(bytecode.target, memory, [&](auto* typed) { assign(typed[offset], value); });
  }

  template <class T> __device__ static M rounded(M x) { return convert<M>(convert<T>(x)); }

// An op's expression names its arguments x, y and z.
#define UNROLLED(opcode, applies, result, a, b, c) \
  case opcode: \
    if constexpr (applies) EACH(i) { \
      [[maybe_unused]] const M x = a, y = b, z = c; \
      held[i] = convert<M>(result); \
    } \
    break;
#define UNARY(opcode, applies, swapped, result) UNROLLED(opcode, applies, (result), held[i], x, x)
#define BINARY(opcode, applies, swapped, result) \
  UNROLLED(opcode, applies, (result), swapped ? other[i] : held[i], swapped ? held[i] : other[i], x)
#define TERNARY(opcode, applies, swapped, result) \
  UNROLLED(opcode, applies, (result), stack[0][i], stack[1][i], held[i])
#define LOOPED(opcode, applies, swapped, result) \
  case opcode: \
    if constexpr (applies) stack[0][i] = convert<M>(result); \
    break;

  __device__ static void apply_unary(int op, M (&held)[SIZE]) {
    switch (op) {
      UNARY(ROUND_FLOAT16, sizeof(M) == 4, 0, rounded<float16>(x))
      UNARY(ROUND_BFLOAT16, sizeof(M) == 4, 0, rounded<bfloat16>(x))
      UNARY(ROUND_INT8, IS_INTEGER<M>, 0, rounded<signed char>(x))
      UNARY(ROUND_32, true, 0, IS_INTEGER<M> ? rounded<int32>(x) : rounded<complex64>(x))
      UNARY(ROUND_INT16, IS_COMPLETE && IS_INTEGER<M>, 0, rounded<short>(x))
      UNARY(ROUND_UINT8, IS_COMPLETE && IS_INTEGER<M>, 0, rounded<unsigned char>(x))
      UNARY(ROUND_UINT16, IS_COMPLETE && IS_INTEGER<M>, 0, rounded<unsigned short>(x))
      UNARY(ROUND_UINT32, IS_COMPLETE && IS_INTEGER<M>, 0, rounded<unsigned>(x))
      UNARY_CASES(UNARY)
    }
  }

  __device__ static void apply_binary(int op, M (&held)[SIZE], const M (&other)[SIZE]) {
    switch (op) { BINARY_CASES(BINARY) }
  }

  __device__ static void apply_ternary(int op, const M (*stack)[SIZE], M (&held)[SIZE]) {
    switch (op) { TERNARY_CASES(TERNARY) }
  }

  // The result takes the place of the first argument.
  __device__ static void apply_looped(int op, M (*stack)[SIZE], int arity) {
#pragma unroll 1
    for (int i = 0; i < SIZE; ++i) {
      [[maybe_unused]] const M x = stack[0][i], y = stack[arity > 1][i], z = stack[arity - 1][i];
      switch (op) { LOOPED_CASES(LOOPED) }
    }
  }
};

// Runs the elements from `first` up to `last`, so that long bytecode can be several launches. Both
// are multiples of a warp's share, except at the bytecode's end. Sums go on from the launch before.
template <class M, bool IS_COMPLETE>
__global__ __launch_bounds__(256, sizeof(M) == 16 || IS_COMPLETE ? 2 : 3) void run_bytecode(
    const __grid_constant__ Bytecode bytecode, const __grid_constant__ Buffers buffers,
    int64 warps, int64 first, int64 last) {
  constexpr int SIZE = Machine<M, IS_COMPLETE>::SIZE;
  const int64 warp = thread_in_grid() / WARP;
  if (warp >= warps) return;
  decltype(widest(M{})) sum{};
#pragma unroll 1
  for (int64 start = first + warp * SIZE * WARP; start < last; start += warps * SIZE * WARP) {
    const bool is_full = start + SIZE * WARP <= bytecode.size;
    const Machine<M, IS_COMPLETE> machine{bytecode, start + threadIdx.x % WARP * PACKET, is_full};
    M held[SIZE] = {};
    machine.run(buffers, held);
    if (bytecode.target.access != SUMMED) machine.store(buffers.target, held);
    else EACH(i) if (is_full || machine.index(i) < bytecode.size) sum = sum + widest(held[i]);
  }
  if (bytecode.target.access != SUMMED) return;
  for (int step = 1; step < WARP; step *= 2) sum = sum + shuffle_xor(sum, step);
  if (threadIdx.x % WARP) return;
  as_typed<IS_COMPLETE>(bytecode.target.type, buffers.target, [&](auto* sums) {
    assign(sums[warp], first ? convert<decltype(sum)>(sums[warp]) + sum : sum);
  });
}
