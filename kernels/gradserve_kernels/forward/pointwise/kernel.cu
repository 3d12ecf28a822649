// Runs the programs that __init__.py describes. A thread takes packets of four elements through
// each instruction together, which makes decoding it cheap beside the memory traffic.
#include "functions.cuh"
#include "grid.cuh"
#include "team.cuh"

constexpr int MOST_OPERANDS = 8, MOST_INSTRUCTIONS = 32, STACK = MOST_OPERANDS + 1;
constexpr int PACKET = 4, WARP_ELEMENTS = 256;

enum Op {
  LOAD, COPY, NEGATIVE, CONJUGATE, ABS, SIGN, EXP, EXPM1, LOG, LOG1P, SQRT, TANH, SIGMOID, ADD,
  SUBTRACT, MULTIPLY, DIVIDE, POWER, MAXIMUM, MINIMUM, EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, KEEP, DROP
};
enum Type { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, COMPLEX64, COMPLEX128, MASK };
enum Access {
  CONSTANT,
  PACKETS,   // A packet is one aligned stretch of memory.
  REPEATED,  // A packet is one element four times.
  SCATTERED,
  SUMMED,  // For the target alone.
};

struct Operand {
  int64 access, type, start;
  int64 constant[2];
  int64 strides[MAX_AXES];
};

struct alignas(8) Instruction {
  short op, operand, is_swapped, type;
};

struct Program {
  int64 size, rank, length;
  Divisor sizes[MAX_AXES];  // Innermost first.
  Operand target, operands[MOST_OPERANDS];
  Instruction code[MOST_INSTRUCTIONS];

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
  static constexpr int SIZE = sizeof(M) == 4 ? 2 * PACKET : PACKET;
  const Program& program;
  int64 first;
  // Whether the warp has all its elements.
  bool is_whole;

  __device__ int64 index(int i) const { return first + i / PACKET * PACKET * WARP + i % PACKET; }

  __device__ void load(const Operand& operand, void* memory, M (&values)[SIZE]) const {
    if (operand.access == CONSTANT) {
      M constant;
      memcpy(&constant, operand.constant, sizeof(M));
      EACH(i) values[i] = constant;
    } else if (operand.access == PACKETS && is_whole) {
      int64 offsets[SIZE / PACKET];
      EACH(i) if (i % PACKET == 0) offsets[i / PACKET] = program.locate(operand, index(i));
      as_typed(operand.type, memory, [&](auto* typed) { load_packets(typed, offsets, values); });
    } else {
      const bool repeats = operand.access == REPEATED;
      EACH(i) {
        const bool is_known = repeats && i % PACKET;
        values[i] = is_known ? values[i - i % PACKET] : read(program, operand, memory, index(i));
      }
    }
  }

  __device__ void store(void* memory, const M (&values)[SIZE]) const {
    const Operand& target = program.target;
    if (target.access == PACKETS && is_whole) {
      int64 offsets[SIZE / PACKET];
      EACH(i) if (i % PACKET == 0) offsets[i / PACKET] = program.locate(target, index(i));
      as_typed(target.type, memory, [&](auto* typed) { store_packets(typed, offsets, values); });
    } else {
      EACH(i) write(program, memory, index(i), values[i]);
    }
  }

  __device__ void run(const Buffers& buffers, M (&held)[SIZE]) const {
    M other[SIZE] = {}, top[SIZE] = {}, below[SIZE] = {};
#pragma unroll 1
    for (int at = 0; at < int(program.length); ++at) {
      const Instruction instruction = program.code[at];
      if (instruction.operand < MOST_OPERANDS) {
        load(program.operands[instruction.operand], buffers.operands[instruction.operand], other);
      } else if (instruction.operand == STACK) {
        EACH(i) other[i] = top[i], top[i] = below[i];
      }
      if (instruction.op == LOAD) {
        EACH(i) below[i] = top[i], top[i] = held[i], held[i] = other[i];
        continue;
      }
      if (instruction.is_swapped) {
        EACH(i) {
          const M kept = held[i];
          held[i] = other[i], other[i] = kept;
        }
      }
      apply(instruction.op, held, other);
      round(instruction.type, held);
    }
  }

 private:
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

  __device__ __noinline__ static M read(const Program& program, const Operand& operand,
                                        void* memory, int64 index) {
    M value{};
    if (index >= program.size) return value;
    const int64 offset = program.locate(operand, index);
    as_typed(operand.type, memory, [&](auto* typed) { value = convert<M>(typed[offset]); });
    return value;
  }

  __device__ __noinline__ static void write(const Program& program, void* memory, int64 index,
                                            M value) {
    if (index >= program.size) return;
    const int64 offset = program.locate(program.target, index);
    as_typed(program.target.type, memory, [&](auto* typed) { assign(typed[offset], value); });
  }

  __device__ static void apply(int op, M (&x)[SIZE], const M (&y)[SIZE]) {
#define CASE(name, result) case name: EACH(i) x[i] = result; return
    switch (op) {
      CASE(NEGATIVE, -x[i]);
      CASE(CONJUGATE, conjugate(x[i]));
      CASE(ABS, magnitude(x[i]));
      CASE(SIGN, sign(x[i]));
      CASE(ADD, x[i] + y[i]);
      CASE(SUBTRACT, x[i] - y[i]);
      CASE(MULTIPLY, x[i] * y[i]);
      CASE(POWER, power(x[i], y[i]));
      CASE(EQUAL, convert<M>(x[i] == y[i]));
      CASE(NOT_EQUAL, convert<M>(!(x[i] == y[i])));
      CASE(KEEP, y[i] == M{} ? M{} : x[i]);
      CASE(DROP, y[i] == M{} ? x[i] : M{});
    }
    if constexpr (!IS_COMPLEX<M>) {
      switch (op) {
        CASE(MAXIMUM, x[i] > y[i] || x[i] != x[i] ? x[i] : y[i]);
        CASE(MINIMUM, x[i] < y[i] || x[i] != x[i] ? x[i] : y[i]);
        CASE(LESS, x[i] < y[i]);
        CASE(LESS_EQUAL, x[i] <= y[i]);
      }
    }
    if constexpr (!IS_INTEGER<M>) {
      switch (op) {
        CASE(DIVIDE, x[i] / y[i]);
        CASE(EXP, exp(x[i]));
        CASE(EXPM1, expm1(x[i]));
        CASE(LOG, log(x[i]));
        CASE(LOG1P, log1p(x[i]));
        CASE(SQRT, sqrt(x[i]));
        CASE(TANH, tanh(x[i]));
        CASE(SIGMOID, sigmoid(x[i]));
      }
    }
  }

  // To the step's own dtype, so that fusing steps changes no result.
  __device__ static void round(int type, M (&x)[SIZE]) {
    if constexpr (IS_COMPLEX<M>) {
      if (type == COMPLEX64 || type == FLOAT32) EACH(i) x[i] = convert<M>(convert<complex64>(x[i]));
    } else if constexpr (IS_INTEGER<M>) {
      if (type == INT32) EACH(i) x[i] = int32(x[i]);
    } else if constexpr (sizeof(M) == 4) {
      if (type == FLOAT16) EACH(i) x[i] = convert<M>(convert<float16>(x[i]));
      if (type == BFLOAT16) EACH(i) x[i] = convert<M>(convert<bfloat16>(x[i]));
    }
  }
};

template <class M>
__global__ __launch_bounds__(256, sizeof(M) == 16 ? 1 : 4) void run_program(
    const __grid_constant__ Program program, const __grid_constant__ Buffers buffers) {
  constexpr int SIZE = Machine<M>::SIZE;
  const int64 warp = thread_in_grid() / WARP;
  if (warp * WARP_ELEMENTS >= program.size) return;
  decltype(widest(M{})) sum{};
#pragma unroll 1
  for (int done = 0; done < WARP_ELEMENTS; done += SIZE * WARP) {
    const int64 start = warp * WARP_ELEMENTS + done;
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
  as_typed(program.target.type, buffers.target, [&](auto* sums) { assign(sums[warp], sum); });
}
