// What every generated module starts with, after its `real` and THREADS. NVRTC has no math.h.
#define INFINITE ((real)__int_as_float(0x7f800000))
#define NOT_A_NUMBER ((real)__int_as_float(0x7fc00000))

// fmax and fmin would swallow a NaN, and with it the news that training has diverged.
__device__ inline real maximum(real a, real b) { return a < b || b != b ? b : a; }
__device__ inline real minimum(real a, real b) { return a > b || b != b ? b : a; }

// Neighbours that move in one instruction, as a float4's do.
template <int N> struct alignas(N * sizeof(real) < 16 ? N * sizeof(real) : 16) Pack {
    real at[N];
};

template <int COLUMNS, int N>
__device__ inline void store(real* matrix, int row, int column, const Pack<N>& pack) {
    real* const first = matrix + (size_t)row * COLUMNS + column;
    if (COLUMNS % N == 0) {
        *(Pack<N>*)first = pack;
        return;
    }
    #pragma unroll
    for (int n = 0; n < N; ++n)
        if (column + n < COLUMNS) first[n] = pack.at[n];
}

// A square tile of a product. The block's 16 by 16 threads each hold REACH by REACH of its sums.
// Both operands pass through shared memory in slabs, SLAB deep and SIDE wide.
template <int REACH> struct Tile {
    static constexpr int SIDE = 16 * REACH, SLAB = 64 / REACH, PACK = REACH < 4 ? REACH : 4;
    static constexpr int PITCH = SIDE + 4;  // spreads a slab's column over the memory banks
    real sums[REACH][REACH] = {};

    // Where a thread's nth row or column lies. Its packs are apart, so that a warp's are together.
    __device__ static int place(int own, int n) { return (n / PACK * 16 + own) * PACK + n % PACK; }

    // A thread's share of one operand's slab, on its way from global to shared memory.
    template <int SIZE, int DEPTH, bool DEPTH_FIRST> struct Share {
        static constexpr int RUN = DEPTH_FIRST ? SIZE : DEPTH, WIDTH = RUN % 4 ? 1 : 4;
        static constexpr int TURNS = SIDE * SLAB / (WIDTH * THREADS);
        Pack<WIDTH> held[TURNS];

        // Neighbouring threads read neighbouring addresses, whichever way the operand lies.
        __device__ static void locate(int turn, int& k, int& i) {
            const int n = (turn * THREADS + threadIdx.x) * WIDTH;
            k = DEPTH_FIRST ? n / SIDE : n % SLAB;
            i = DEPTH_FIRST ? n % SIDE : n / SLAB;
        }

        // Addresses are clamped, and not guarded, so that no load waits for another.
        __device__ void fetch(const real* operand, int i0, int k0) {
            #pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                int k, i;
                locate(turn, k, i);
                k += k0, i += i0;
                if (DEPTH % SLAB) k = min(k, DEPTH - (DEPTH_FIRST ? 1 : WIDTH));
                if (SIZE % SIDE) i = min(i, SIZE - (DEPTH_FIRST ? WIDTH : 1));
                const size_t at = DEPTH_FIRST ? (size_t)k * SIZE + i : (size_t)i * DEPTH + k;
                held[turn] = *(const Pack<WIDTH>*)(operand + at);
            }
        }

        __device__ void stash(real* slab, int k0) const {
            #pragma unroll
            for (int turn = 0; turn < TURNS; ++turn) {
                int k, i;
                locate(turn, k, i);
                const Pack<WIDTH> pack = DEPTH % SLAB && k0 + k >= DEPTH ? Pack<WIDTH>{} : held[turn];
                if (DEPTH_FIRST) {
                    *(Pack<WIDTH>*)(slab + k * PITCH + i) = pack;
                } else {
                    #pragma unroll
                    for (int n = 0; n < WIDTH; ++n) slab[(k + n) * PITCH + i] = pack.at[n];
                }
            }
        }
    };

    // Sum over depths from `first`, a multiple of SLAB, to `last`, which is one too or else DEPTH.
    template <int ROWS, int COLUMNS, int DEPTH, bool TURNS_LEFT, bool TURNS_RIGHT>
    __device__ void multiply(const real* left, const real* right, int row0, int column0,
                             int first, int last, real* shared) {
        real *const lefts = shared, *const rights = shared + SLAB * PITCH;
        Share<ROWS, DEPTH, TURNS_LEFT> of_left;
        Share<COLUMNS, DEPTH, !TURNS_RIGHT> of_right;
        of_left.fetch(left, row0, first);
        of_right.fetch(right, column0, first);
        #pragma unroll 1
        for (int k0 = first; k0 < last; k0 += SLAB) {
            of_left.stash(lefts, k0);
            of_right.stash(rights, k0);
            __syncthreads();
            if (k0 + SLAB < last) {  // the next slab is on its way while this one is multiplied
                of_left.fetch(left, row0, k0 + SLAB);
                of_right.fetch(right, column0, k0 + SLAB);
            }
            #pragma unroll 8
            for (int k = 0; k < min(SLAB, DEPTH); ++k) add(lefts + k * PITCH, rights + k * PITCH);
            __syncthreads();
        }
    }

    __device__ void add(const real* lefts, const real* rights) {
        Pack<PACK> a[REACH / PACK], b[REACH / PACK];
        #pragma unroll
        for (int n = 0; n < REACH; n += PACK) {
            a[n / PACK] = *(const Pack<PACK>*)(lefts + place(threadIdx.x / 16, n));
            b[n / PACK] = *(const Pack<PACK>*)(rights + place(threadIdx.x % 16, n));
        }
        #pragma unroll
        for (int n = 0; n < REACH * REACH; ++n) {
            const int i = n / REACH, j = n % REACH;
            sums[i][j] += a[i / PACK].at[i % PACK] * b[j / PACK].at[j % PACK];
        }
    }

    // Registers cannot be indexed, so a loop that is not unrolled brings each row to the top.
    __device__ void drop_first_row() {
        #pragma unroll
        for (int n = REACH; n < REACH * REACH; ++n)
            sums[n / REACH - 1][n % REACH] = sums[n / REACH][n % REACH];
    }
};
