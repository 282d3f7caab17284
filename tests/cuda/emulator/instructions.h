// What each PTX instruction does, by its name without hints, space or rounding mode.
#pragma once
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <string>

#include "memory.h"

using Operation = std::function<void(const Instruction&, const Threads&, Registers, Memory&)>;
using std::string;
using u32 = uint32_t;
using u64 = uint64_t;

enum Control { UNKNOWN, BRANCH, EXIT, BARRIER, WARP_BARRIER, SHUFFLE };  // these are block.cpp's
inline std::vector<Operation> operations(SHUFFLE + 1);
inline std::map<string, int> operation_numbers{
    {"bra", BRANCH}, {"exit", EXIT}, {"bar", BARRIER}, {"barrier", BARRIER},
    {"bar.warp", WARP_BARRIER}, {"shfl.bfly.b32", SHUFFLE}};

inline void define(const string& name, Operation operation) {
    operation_numbers[name] = operations.size();
    operations.push_back(operation);
}

// CuPy compiles with -ftz=true.
template <class T> T flushed(T value) {
    if constexpr (std::is_same_v<T, float>)
        if (std::fabs(value) < std::numeric_limits<float>::min()) return value * 0;
    return value;
}

// An instruction that sets its first operand, a Result, to `f` of the others, which are Types.
template <class Result, class... Types, class F, size_t... N>
void define_each(const string& name, F f, std::index_sequence<N...>) {
    define(name, [f](const Instruction& i, const Threads& threads, Registers registers, Memory&) {
        const Register out = registers[i.operands[0]], in[] = {registers[i.operands[N + 1]]...};
        for (int t : threads) out.set(t, flushed(Result(f(in[N].template get<Types>(t)...))));
    });
}

template <class Result, class... Types, class F> void each(const string& name, F f) {
    define_each<Result, Types...>(name, f, std::index_sequence_for<Types...>());
}

// The address is the first operand, and the others are a vector's elements.
template <class T, bool writes> void define_access(const string& name) {
    define(name, [](const Instruction& i, const Threads& threads, Registers r, Memory& memory) {
        const int count = i.count - 1;
        if (worst_conflict && i.space == SHARED)
            count_conflicts(threads, r[i.operands[0]], i.offset, count * sizeof(T));
        for (int t : threads) {
            const u64 address = r[i.operands[0]].get<u64>(t) + i.offset;
            T* const at = (T*)memory.reach(i.space, t, address, count * sizeof(T), writes);
            for (int n = 0; n < count; ++n) {
                if (writes) at[n] = r[i.operands[n + 1]].template get<T>(t);
                else r[i.operands[n + 1]].set(t, at[n]);
            }
        }
    });
}

// `type` names T. These only move bits, so floats pass through them as integers.
template <class T> void define_moves(const string& type) {
    define_access<T, false>("ld." + type);
    define_access<T, true>("st." + type);
    each<T, T>("mov." + type, [](T a) { return a; });
    each<T, T, T, bool>("selp." + type, [](T a, T b, bool p) { return p ? a : b; });
}

template <class T> void define_arithmetic(const string& type) {
    each<T, T, T>("add." + type, std::plus<T>());
    each<T, T, T>("sub." + type, std::minus<T>());
    each<T, T>("neg." + type, std::negate<T>());
    each<bool, T, T>("setp.eq." + type, std::equal_to<T>());
    each<bool, T, T>("setp.ne." + type, [](T a, T b) { return a < b || a > b; });
    each<bool, T, T>("setp.lt." + type, std::less<T>());
    each<bool, T, T>("setp.le." + type, std::less_equal<T>());
    each<bool, T, T>("setp.gt." + type, std::greater<T>());
    each<bool, T, T>("setp.ge." + type, std::greater_equal<T>());
}

template <class T, class Wide> void define_integer(const string& type) {
    constexpr u32 BITS = 8 * sizeof(T);
    define_moves<T>(type);
    define_arithmetic<T>(type);
    each<T, T, T>("mul.lo." + type, [](T a, T b) { return Wide(a) * b; });
    each<T, T, T>("mul.hi." + type, [](T a, T b) { return Wide(a) * b >> BITS; });
    each<T, T, T, T>("mad.lo." + type, [](T a, T b, T c) { return Wide(a) * b + c; });
    if constexpr (BITS < 64) {
        each<Wide, T, T>("mul.wide." + type, [](T a, T b) { return Wide(a) * b; });
        each<Wide, T, T, Wide>("mad.wide." + type, [](T a, T b, Wide c) { return Wide(a) * b + c; });
    }
    each<T, T, T>("div." + type, [](T a, T b) { return b ? Wide(a) / b : -1; });
    each<T, T, T>("rem." + type, [](T a, T b) { return b ? Wide(a) % b : -1; });
    each<T, T, T>("min." + type, [](T a, T b) { return std::min(a, b); });
    each<T, T, T>("max." + type, [](T a, T b) { return std::max(a, b); });
    each<T, T>("abs." + type, [](T a) { return a < 0 ? -a : a; });
    each<T, T, u32>("shr." + type, [](T a, u32 n) { return Wide(a) >> (n < BITS ? n : BITS); });
}

template <class T> void define_logic(const string& type) {
    define_moves<T>(type);
    each<T, T, T>("and." + type, std::bit_and<T>());
    each<T, T, T>("or." + type, std::bit_or<T>());
    each<T, T, T>("xor." + type, std::bit_xor<T>());
}

template <class T> void define_bits(const string& type) {
    constexpr u32 BITS = 8 * sizeof(T);
    using u8 = uint8_t;
    static const auto ones = [](u8 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; };
    define_logic<T>(type);
    each<T, T>("not." + type, std::bit_not<T>());
    each<bool, T, T>("setp.eq." + type, std::equal_to<T>());
    each<bool, T, T>("setp.ne." + type, std::not_equal_to<T>());
    each<T, T, u32>("shl." + type, [](T a, u32 n) { return n < BITS ? u64(a) << n : 0; });
    each<u32, T>("popc." + type, [](T a) { return __builtin_popcountll(a); });
    each<u32, T>("clz." + type, [](T a) { return a ? __builtin_clzll(a) + BITS - 64 : BITS; });
    each<T, T, u8, u8>("bfe.u" + type.substr(1), [](T a, u8 at, u8 n) { return a >> at & ones(n); });
    each<T, T, T, u8, u8>("bfi." + type, [](T a, T b, u8 at, u8 n) {
        return (b & ~(ones(n) << at)) | (a & ones(n)) << at;
    });
}

template <class T, class Bits> void define_float(const string& type) {
    define_moves<Bits>(type);
    define_arithmetic<T>(type);
    each<T, T, T>("mul." + type, std::multiplies<T>());
    each<T, T, T>("div." + type, std::divides<T>());
    each<T, T, T, T>("fma." + type, [](T a, T b, T c) { return std::fma(a, b, c); });
    each<T, T, T>("min." + type, [](T a, T b) { return std::fmin(a, b); });
    each<T, T, T>("max." + type, [](T a, T b) { return std::fmax(a, b); });
    each<T, T, T>("min.NaN." + type, [](T a, T b) { return a > b || b != b ? b : a; });
    each<T, T, T>("max.NaN." + type, [](T a, T b) { return a < b || b != b ? b : a; });
    each<T, T, T>("copysign." + type, [](T a, T b) { return std::copysign(b, a); });
    each<T, T>("abs." + type, [](T a) { return std::fabs(a); });
    each<T, T>("sqrt." + type, [](T a) { return std::sqrt(a); });
    each<T, T>("rsqrt." + type, [](T a) { return 1 / std::sqrt(a); });
    each<T, T>("rcp." + type, [](T a) { return 1 / a; });
    each<T, T>("ex2." + type, [](T a) { return std::exp2(a); });
    each<T, T>("lg2." + type, [](T a) { return std::log2(a); });
    each<T, T>("cvt.sat." + type + "." + type, [](T a) { return std::fmin(std::fmax(a, 0), 1); });
    each<T, T>("round." + type + "." + type, [](T a) { return std::nearbyint(a); });
    // These are true of a NaN.
    each<bool, T, T>("setp.equ." + type, [](T a, T b) { return !(a < b || a > b); });
    each<bool, T, T>("setp.neu." + type, [](T a, T b) { return a != b; });
    each<bool, T, T>("setp.ltu." + type, [](T a, T b) { return !(a >= b); });
    each<bool, T, T>("setp.leu." + type, [](T a, T b) { return !(a > b); });
    each<bool, T, T>("setp.gtu." + type, [](T a, T b) { return !(a <= b); });
    each<bool, T, T>("setp.geu." + type, [](T a, T b) { return !(a < b); });
    each<bool, T, T>("setp.nan." + type, [](T a, T b) { return a != a || b != b; });
    each<bool, T, T>("setp.num." + type, [](T a, T b) { return a == a && b == b; });
}

template <class F> void for_each_number_type(F f) {
    f(int8_t(), "s8"), f(int16_t(), "s16"), f(int32_t(), "s32"), f(int64_t(), "s64");
    f(uint8_t(), "u8"), f(uint16_t(), "u16"), f(u32(), "u32"), f(u64(), "u64");
    f(float(), "f32"), f(double(), "f64");
}

template <class To, class From> void define_conversion(const string& types) {
    if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
        using Limits = std::numeric_limits<To>;
        each<To, From>("round." + types, [](From a) {
            if (a != a) return To(0);
            if (a >= From(Limits::max())) return Limits::max();
            return a <= From(Limits::min()) ? Limits::min() : To(std::nearbyint(a));
        });
    } else {
        each<To, From>("cvt." + types, [](From a) { return a; });
    }
}

// Between a register and its equal parts, the lowest first.
template <int BITS, bool packs> void define_packing(const string& name) {
    define(name, [](const Instruction& i, const Threads& threads, Registers r, Memory&) {
        const int parts = i.count - 1, width = BITS / parts;
        const u64 mask = ~0ull >> (64 - width);
        const Register whole = r[i.operands[packs ? 0 : parts]];
        for (int t : threads) {
            u64 bits = packs ? 0 : whole.get<u64>(t);
            for (int n = 0; n < parts; ++n) {
                if (packs) bits |= (r[i.operands[n + 1]].get<u64>(t) & mask) << n * width;
                else r[i.operands[n]].set(t, bits >> n * width & mask);
            }
            whole.set(t, bits);
        }
    });
}

// Between an offset in some space and a generic address.
template <int sign> void define_translation(const string& name) {
    define(name, [](const Instruction& i, const Threads& threads, Registers r, Memory& memory) {
        for (int t : threads) {
            const u64 base = u64(memory.base(i.space, t));
            r[i.operands[0]].set(t, r[i.operands[1]].get<u64>(t) + sign * base);
        }
    });
}

inline u32 permuted_bytes(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int n = 0; n < 4; ++n, selectors >>= 4) {
        const int8_t byte = (u64(high) << 32 | low) >> 8 * (selectors & 7);
        result |= u32(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * n;
    }
    return result;
}

inline void define_all() {
    define_integer<int16_t, int32_t>("s16"), define_integer<uint16_t, u32>("u16");
    define_integer<int32_t, int64_t>("s32"), define_integer<u32, u64>("u32");
    define_integer<int64_t, __int128>("s64"), define_integer<u64, unsigned __int128>("u64");
    define_bits<uint16_t>("b16"), define_bits<u32>("b32"), define_bits<u64>("b64");
    define_moves<int8_t>("s8"), define_moves<uint8_t>("u8"), define_moves<uint8_t>("b8");
    define_float<float, u32>("f32"), define_float<double, u64>("f64");
    define_logic<bool>("pred");
    each<bool, bool>("not.pred", std::logical_not<bool>());
    each<bool, u64>("mov.pred", [](u64 a) { return a & 1; });  // true may be written as -1
    for_each_number_type([](auto to, string to_name) {
        for_each_number_type([&](auto from, string from_name) {
            define_conversion<decltype(to), decltype(from)>(to_name + "." + from_name);
        });
    });
    define_packing<32, true>("pack.b32"), define_packing<32, false>("unpack.b32");
    define_packing<64, true>("pack.b64"), define_packing<64, false>("unpack.b64");
    define_translation<1>("cvta.u64"), define_translation<-1>("cvta.to.u64");
    each<u32, u32, u32, u32>("prmt.b32", permuted_bytes);
    each<u32, u32>("bfind.u32", [](u32 a) { return a ? 31 - __builtin_clz(a) : -1; });
    each<u32, u32, u32, u32>("shf.l.wrap.b32", [](u32 low, u32 high, u32 n) {
        return (u64(high) << 32 | low) << n % 32 >> 32;
    });
    each<u32, u32, u32, u32>("shf.r.wrap.b32", [](u32 low, u32 high, u32 n) {
        return (u64(high) << 32 | low) >> n % 32;
    });
}
