// What a block of threads is made of.
#pragma once
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

struct Instruction {
    int32_t operation, guard, is_negated, rounding, space, count;
    int32_t offset;  // added to an address; or where a branch leads
    int32_t operands[6];
};

struct Constant {
    uint64_t index, value;
};

struct History;

struct Launch {
    const Instruction* code;
    const Constant* constants;
    char *parameters, *heap;
    const uint8_t* owners;
    History* history;
    int64_t heap_bytes, shared_bytes, local_bytes, constant_count, register_count, device;
    int64_t grid[3], block[3];
};

using Threads = std::vector<int>;
using Fault = const char*;  // thrown

// One register, for every thread of the block.
struct Register {
    uint64_t* values;

    template <class T> T get(int thread) const {
        T value;
        std::memcpy(&value, values + thread, sizeof value);
        return value;
    }

    template <class T> void set(int thread, T value) const {
        uint64_t bits = 0;
        if constexpr (std::is_integral_v<T>) bits = value;  // which extends a sign
        else std::memcpy(&bits, &value, sizeof value);
        values[thread] = bits;
    }
};

struct Registers {
    uint64_t* values;
    int threads;

    Register operator[](int index) const { return {values + size_t(index) * threads}; }
};
