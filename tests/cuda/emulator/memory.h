// Where an address leads, and whether a thread may go there.
//
// Threads run in step here, which would hide a missing barrier. So each word remembers who used it
// last, and any two uses that a GPU could put in either order are a fault, if one is a write.
#pragma once
#include <algorithm>
#include <array>

#include "block.h"

enum Space { GENERIC, SHARED, LOCAL, PARAMETER };
constexpr int GRANULE = 256, WORD = 4;
constexpr int16_t SEVERAL = -1;

// A phase is one block's time between two barriers. Phases are numbered in the order they ran.
struct History {
    uint32_t write_phase, read_phase;
    int16_t writer, reader;
};

// The most words of one bank of shared memory that threads which are served together have used.
// Counting is slow, so it is off while this is 0.
inline int worst_conflict = 0;

// Threads are served together if they are neighbours whose accesses fill the 32 banks between them.
inline void count_conflicts(const Threads& threads, Register addresses, int offset, int bytes) {
    constexpr int BANKS = 32;
    const int together = BANKS * WORD / std::max(bytes, WORD);
    std::vector<std::array<uint32_t, 3>> uses;  // group, bank and word
    for (int t : threads) {
        const uint32_t word = (addresses.get<uint32_t>(t) + offset) / WORD;
        uses.push_back({uint32_t(t / together), word % BANKS, word});
    }
    std::sort(uses.begin(), uses.end());
    uses.erase(std::unique(uses.begin(), uses.end()), uses.end());
    for (size_t at = 0, first = 0; at < uses.size(); ++at) {
        if (uses[at][0] != uses[first][0] || uses[at][1] != uses[first][1]) first = at;
        worst_conflict = std::max(worst_conflict, int(at - first + 1));
    }
}

class Memory {
public:
    Memory(const Launch& launch, int threads)
        : launch(launch), shared(launch.shared_bytes), local(launch.local_bytes * threads),
          launch_start(phase + 1) {}

    void start_block() {
        shared.assign(shared.size(), -1);  // NaN
        shared_history.assign(shared.size() / WORD, {});
        block_start = ++phase;
    }

    void pass_barrier() { ++phase; }

    char* base(int space, int thread) {
        if (space == SHARED) return shared.data();
        if (space == LOCAL) return local.data() + thread * launch.local_bytes;
        return space == PARAMETER ? launch.parameters : nullptr;
    }

    char* reach(int space, int thread, uint64_t address, int bytes, bool writes) {
        char* const at = base(space, thread) + (space == SHARED ? uint32_t(address) : address);
        if (uintptr_t(at) % bytes) throw Fault("misaligned address");
        if (const uint64_t offset = at - launch.heap; offset < uint64_t(launch.heap_bytes)) {
            if (launch.owners[offset / GRANULE] != launch.device + 1)
                throw Fault("memory that is free, or another device's");
            record(launch.history + offset / WORD, bytes, thread, writes);
        } else if (const uint64_t offset = at - shared.data(); offset < shared.size()) {
            record(&shared_history[offset / WORD], bytes, thread, writes);
        } else if (space != PARAMETER && uint64_t(at - local.data()) >= local.size()) {
            throw Fault("address out of bounds");
        }
        return at;
    }

private:
    // Uses of less than a word are not watched. Only CuPy's own kernels make them.
    void record(History* words, int bytes, int thread, bool writes) {
        for (History* word = words; word < words + bytes / WORD; ++word) {
            check(word->write_phase, word->writer, thread);
            if (writes) {
                check(word->read_phase, word->reader, thread);
                word->write_phase = phase, word->writer = thread;
            } else if (!is_another_block(word->read_phase)) {
                word->reader = word->read_phase == phase && word->reader != thread ? SEVERAL : thread;
                word->read_phase = phase;
            }
        }
    }

    void check(uint32_t when, int who, int thread) const {
        if (is_another_block(when)) throw Fault("race between blocks");
        if (when == phase && who != thread) throw Fault("race between threads");
    }

    bool is_another_block(uint32_t when) const { return launch_start <= when && when < block_start; }

    static inline uint32_t phase = 0;
    const Launch& launch;
    std::vector<char> shared, local;
    std::vector<History> shared_history;
    uint32_t launch_start, block_start = 0;
};
