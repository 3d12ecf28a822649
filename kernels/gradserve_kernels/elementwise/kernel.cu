// Runs the programs that __init__.py describes. A thread takes packets of four elements through
// each instruction together, which makes decoding it cheap beside the memory traffic.
#include "functions.cuh"
#include "grid.cuh"
#include "team.cuh"

constexpr int MOST_OPERANDS = 8, MOST_WORDS = 64;
constexpr int PACKET = 4;

// plan.py breaks each instruction into one or two of these. From TAKE on they have an operand.
enum Op {
  PUSH, ROUND_FLOAT16, ROUND_BFLOAT16, ROUND_32, NEGATIVE, CONJUGATE, ABS, SIGN, EXP, EXPM1, LOG,
  LOG1P, SQRT, TANH, SIGMOID, TAKE, ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, MAXIMUM, MINIMUM, EQUAL,
  NOT_EQUAL, LESS, LESS_EQUAL, KEEP, DROP
};
enum Type { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, COMPLEX64, COMPLEX128, MASK };
enum Access {
  CONSTANT,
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

// `at` is an operand's number, or a place on the stack.
struct alignas(4) Word {
  unsigned char op, at, is_on_stack, is_swapped;
};

struct Program {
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
template <class Visit> __device__ void as_typed(int type, void* memory, Visit visit) {
  switch (type) {
    case FLOAT16: return visit(static_cast<float16*>(memory));
    case BFLOAT16: return visit(static_cast<bfloat16*>(memory));
    case FLOAT32: return visit(static_cast<float32*>(memory));
    case FLOAT64: return visit(static_cast<float64*>(memory));
    case INT32: return visit(static_cast<int32*>(memory));
    case INT64: return visit(static_cast<int64*>(memory));
    case COMPLEX64: return visit(static_cast<complex64*>(memory));
    case COMPLEX128: return visit(static_cast<complex128*>(memory));
    default: return visit(static_cast<bool*>(memory));
  }
}

template <class T> struct alignas(sizeof(T) < 4 ? PACKET * sizeof(T) : VECTOR_BYTES) Packet {
  T items[PACKET];
};

#define EACH(i) _Pragma("unroll") for (int i = 0; i < SIZE; ++i)

// A thread's share of a warp's elements, in the type M that they are computed in.
template <class M> struct Machine {
  static constexpr int SIZE = 64 / sizeof(M), STACK_DEPTH = 2;
  const Program& program;
  int64 first;
  // Whether the warp has all its elements.
  bool is_whole;

  __device__ int64 index(int i) const { return first + i / PACKET * PACKET * WARP + i % PACKET; }

  __device__ void load(const Operand& operand, void* memory, M (&values)[SIZE]) const {
    if (operand.access <= SINGLE) {
      M constant;
      memcpy(&constant, operand.constant, sizeof(M));
      if (operand.access == SINGLE) constant = read(operand, memory, 0);
      EACH(i) values[i] = constant;
    } else if (operand.access == PACKETS && is_whole) {
      int64 offsets[SIZE / PACKET];
      locate_packets(operand, offsets);
      as_typed(operand.type, memory, [&](auto* typed) { load_packets(typed, offsets, values); });
    } else {
      // A loop, through memory: unrolled, this rare path would crowd the common ones' registers.
      M found[SIZE], value{};
#pragma unroll 1
      for (int i = 0; i < SIZE; ++i) {
        if (operand.access != REPEATED || i % PACKET == 0) value = read(operand, memory, index(i));
        found[i] = value;
      }
      EACH(i) values[i] = found[i];
    }
  }

  __device__ void store(void* memory, const M (&values)[SIZE]) const {
    const Operand& target = program.target;
    if (target.access == PACKETS && is_whole) {
      int64 offsets[SIZE / PACKET];
      locate_packets(target, offsets);
      as_typed(target.type, memory, [&](auto* typed) { store_packets(typed, offsets, values); });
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
    for (int at = 0; at < int(program.length); ++at) {
      const Word word = program.code[at];
      if (word.op == PUSH) {
        EACH(i) stack[word.at][i] = held[i];
      } else if (word.op < TAKE) {
        apply(word.op, held);
      } else {
        M other[SIZE];
        if (word.is_on_stack) EACH(i) other[i] = stack[word.at][i];
        else load(program.operands[word.at], buffers.operands[word.at], other);
        apply(word.op + SWAPPED * word.is_swapped, held, other);
      }
    }
  }

 private:
  __device__ void locate_packets(const Operand& operand, int64 (&offsets)[SIZE / PACKET]) const {
    if (program.rank == 1) {
      EACH(i) if (i % PACKET == 0) offsets[i / PACKET] = operand.start + index(i);
    } else {
      EACH(i) if (i % PACKET == 0) offsets[i / PACKET] = program.locate(operand, index(i));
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
    if (index >= program.size) return value;
    const int64 offset = program.locate(operand, index);
    as_typed(operand.type, memory, [&](auto* typed) { value = convert<M>(typed[offset]); });
    return value;
  }

  __device__ void write(void* memory, int64 index, M value) const {
    if (index >= program.size) return;
    const int64 offset = program.locate(program.target, index);
    as_typed(program.target.type, memory, [&](auto* typed) { assign(typed[offset], value); });
  }

  template <class T> __device__ static M rounded(M x) { return convert<M>(convert<T>(x)); }

#define CASE_IF(name, applies, result) case name: if constexpr (applies) EACH(i) x[i] = result; break
#define CASE(name, result) CASE_IF(name, true, result)
// With a case of its own for each order, no register has to move.
#define EITHER_WAY(name, applies, function) \
  CASE_IF(name, applies, function(x[i], y[i])); \
  CASE_IF(name + SWAPPED, applies, function(y[i], x[i]))

  static constexpr bool ORDERED = !IS_COMPLEX<M>, FLOATING = !IS_INTEGER<M>;
  static constexpr int SWAPPED = DROP + 1 - TAKE;

  __device__ static void apply(int op, M (&x)[SIZE]) {
    switch (op) {
      CASE_IF(ROUND_FLOAT16, sizeof(M) == 4, rounded<float16>(x[i]));
      CASE_IF(ROUND_BFLOAT16, sizeof(M) == 4, rounded<bfloat16>(x[i]));
      CASE(ROUND_32, FLOATING ? rounded<complex64>(x[i]) : rounded<int32>(x[i]));
      CASE(NEGATIVE, -x[i]);
      CASE(CONJUGATE, conjugate(x[i]));
      CASE(ABS, magnitude(x[i]));
      CASE(SIGN, sign(x[i]));
      CASE_IF(EXP, FLOATING, exp(x[i]));
      CASE_IF(EXPM1, FLOATING, expm1(x[i]));
      CASE_IF(LOG, FLOATING, log(x[i]));
      CASE_IF(LOG1P, FLOATING, log1p(x[i]));
      CASE_IF(SQRT, FLOATING, sqrt(x[i]));
      CASE_IF(TANH, FLOATING, tanh(x[i]));
      CASE_IF(SIGMOID, FLOATING, sigmoid(x[i]));
    }
  }

  __device__ static void apply(int op, M (&x)[SIZE], const M (&y)[SIZE]) {
    switch (op) {
      CASE(TAKE, y[i]);
      CASE(ADD, x[i] + y[i]);
      CASE(MULTIPLY, x[i] * y[i]);
      CASE(EQUAL, convert<M>(x[i] == y[i]));
      CASE(NOT_EQUAL, convert<M>(!(x[i] == y[i])));
      CASE_IF(MAXIMUM, ORDERED, x[i] > y[i] || x[i] != x[i] ? x[i] : y[i]);
      CASE_IF(MINIMUM, ORDERED, x[i] < y[i] || x[i] != x[i] ? x[i] : y[i]);
      EITHER_WAY(SUBTRACT, true, difference);
      EITHER_WAY(DIVIDE, FLOATING, quotient);
      EITHER_WAY(LESS, ORDERED, is_less);
      EITHER_WAY(LESS_EQUAL, ORDERED, is_at_most);
      EITHER_WAY(KEEP, true, kept);
      EITHER_WAY(DROP, true, dropped);
      default: raise(op != POWER, x, y);
    }
  }

  // pow is too long to unroll.
  __device__ static void raise(bool is_swapped, M (&x)[SIZE], const M (&y)[SIZE]) {
    M pairs[2][SIZE];
    EACH(i) pairs[0][i] = x[i], pairs[1][i] = y[i];
#pragma unroll 1
    for (int i = 0; i < SIZE; ++i) pairs[0][i] = power(pairs[is_swapped][i], pairs[!is_swapped][i]);
    EACH(i) x[i] = pairs[0][i];
  }

  __device__ static M difference(M a, M b) { return a - b; }
  __device__ static M quotient(M a, M b) { return a / b; }
  __device__ static M is_less(M a, M b) { return a < b; }
  __device__ static M is_at_most(M a, M b) { return a <= b; }
  __device__ static M kept(M a, M mask) { return mask == M{} ? M{} : a; }
  __device__ static M dropped(M a, M mask) { return mask == M{} ? a : M{}; }
};

// Runs the elements from `first` up to `last`, so that a long program can be several launches. Both
// are multiples of a warp's share, except at the program's end. Sums go on from the launch before.
template <class M>
__global__ __launch_bounds__(256, sizeof(M) == 16 ? 2 : 3) void run_program(
    const __grid_constant__ Program program, const __grid_constant__ Buffers buffers,
    int64 warps, int64 first, int64 last) {
  constexpr int SIZE = Machine<M>::SIZE;
  const int64 warp = thread_in_grid() / WARP;
  if (warp >= warps) return;
  decltype(widest(M{})) sum{};
#pragma unroll 1
  for (int64 start = first + warp * SIZE * WARP; start < last; start += warps * SIZE * WARP) {
    const bool is_whole = start + SIZE * WARP <= program.size;
    const Machine<M> machine{program, start + threadIdx.x % WARP * PACKET, is_whole};
    M held[SIZE] = {};
    machine.run(buffers, held);
    if (program.target.access != SUMMED) machine.store(buffers.target, held);
    else EACH(i) if (is_whole || machine.index(i) < program.size) sum = sum + widest(held[i]);
  }
  if (program.target.access != SUMMED) return;
  for (int step = 1; step < WARP; step *= 2) sum = sum + shuffle_xor(sum, step);
  if (threadIdx.x % WARP) return;
  as_typed(program.target.type, buffers.target, [&](auto* sums) {
    assign(sums[warp], first ? convert<decltype(sum)>(sums[warp]) + sum : sum);
  });
}
