// Runs a kernel one block after another. Threads that are at the same instruction run it together.
#include <cfenv>
#include <utility>

#include "instructions.h"

namespace {

constexpr int WARP = 32, LANE_REGISTER = 12;
constexpr int ROUNDINGS[] = {FE_TONEAREST, FE_DOWNWARD, FE_UPWARD, FE_TOWARDZERO};

using Places = std::map<int, Threads>;  // by their next instruction

void join(Places& places, int line, const Threads& threads) {
    if (!threads.empty()) places[line].insert(places[line].end(), threads.begin(), threads.end());
}

class Block {
public:
    Block(const Launch& launch, int& line)
        : launch(launch), line(line), size(launch.block[0] * launch.block[1] * launch.block[2]),
          memory(launch, size) {
        static std::vector<uint64_t> storage;
        storage.resize(std::max<size_t>(storage.size(), launch.register_count * size));
        registers = {storage.data(), size};
        for (int thread = 0; thread < size; ++thread) {
            everyone.push_back(thread);
            set_position(0, thread, thread, launch.block);
            registers[LANE_REGISTER].set(thread, thread % WARP);
        }
        for (const Constant* c = launch.constants; c < launch.constants + launch.constant_count; ++c)
            std::fill_n(registers[c->index].values, size, c->value);
    }

    void run(int64_t number) {
        for (int thread : everyone) set_position(6, thread, number, launch.grid);
        memory.start_block();
        join(running, 0, everyone);
        while (!running.empty()) {
            advance();
            if (running.empty() && !shuffling.empty()) shuffle();
            if (running.empty() && !waiting.empty()) pass_barrier();
        }
    }

private:
    // Three registers for where `number` lies in `sizes`, then three for the sizes.
    void set_position(int first, int thread, int64_t number, const int64_t* sizes) {
        for (int axis = 0; axis < 3; number /= sizes[axis++]) {
            registers[first + axis].set(thread, number % sizes[axis]);
            registers[first + 3 + axis].set(thread, sizes[axis]);
        }
    }

    // The threads that are furthest behind go first, so that those that parted meet again.
    void advance() {
        const auto first = running.extract(running.begin());
        const Threads& threads = first.mapped();
        for (line = first.key(); running.empty() || running.begin()->first != line; ++line) {
            const Instruction& i = launch.code[line];
            const Threads& active = i.guard < 0 ? threads : chosen_by(i, threads);
            if (i.operation > SHUFFLE) {
                if (i.rounding) std::fesetround(ROUNDINGS[i.rounding]);
                operations[i.operation](i, active, registers, memory);
                if (i.rounding) std::fesetround(FE_TONEAREST);
                continue;
            }
            if (i.operation == UNKNOWN && !active.empty()) throw Fault("not emulated");
            if (i.operation == BRANCH) join(running, i.offset, active);
            if (i.operation == BARRIER) join(waiting, line, active);
            if (i.operation >= WARP_BARRIER) join(shuffling, line, active);
            if (i.guard >= 0) join(running, line + 1, skipped);
            return;
        }
        join(running, line, threads);
    }

    const Threads& chosen_by(const Instruction& i, const Threads& threads) {
        chosen.clear(), skipped.clear();
        for (int t : threads)
            (registers[i.guard].get<bool>(t) != bool(i.is_negated) ? chosen : skipped).push_back(t);
        return chosen;
    }

    void shuffle() {
        for (const auto& [at, threads] : shuffling) {
            join(running, at + 1, threads);
            if (launch.code[line = at].operation == WARP_BARRIER) {
                memory.pass_barrier();  // too lenient, but only CuPy's own kernels have these
                continue;
            }
            const int32_t* const operands = launch.code[at].operands;
            std::vector<int64_t> offered(size, -1);
            for (int t : threads) offered[t] = registers[operands[1]].get<u32>(t);
            for (int t : threads) {
                const int partner = t ^ registers[operands[2]].get<int>(t);
                if (partner >= size || offered[partner] < 0) throw Fault("a lane misses a shuffle");
                registers[operands[0]].set(t, offered[partner]);
            }
        }
        shuffling.clear();
    }

    void pass_barrier() {
        line = waiting.begin()->first;
        if (waiting.size() > 1) throw Fault("threads wait at different barriers");
        join(running, line + 1, waiting[line]);
        waiting.clear();
        memory.pass_barrier();
    }

    const Launch& launch;
    int& line;
    const int size;
    Memory memory;
    Registers registers;
    Threads everyone, chosen, skipped;
    Places running, waiting, shuffling;
};

}  // namespace

extern "C" int find_operation(const char* name) {
    if (operations.size() == SHUFFLE + 1) define_all();
    return operation_numbers.count(name) ? operation_numbers[name] : UNKNOWN;
}

// Returns the worst bank conflict since the last call, and starts or stops counting.
extern "C" int take_worst_conflict(int goes_on) { return std::exchange(worst_conflict, goes_on); }

// Returns the fault, if there is one, and leaves its instruction's number in `line`.
extern "C" Fault run_kernel(const Launch* launch, int* line) {
    try {
        Block block(*launch, *line);
        const int64_t blocks = launch->grid[0] * launch->grid[1] * launch->grid[2];
        for (int64_t number = 0; number < blocks; ++number) block.run(number);
        return nullptr;
    } catch (Fault fault) {
        return fault;
    }
}
