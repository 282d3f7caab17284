// Every generated kernel starts with this, after it defines `real` and THREADS. NVRTC has no math.h.
#define INFINITE ((real)__int_as_float(0x7f800000))
#define NOT_A_NUMBER ((real)__int_as_float(0x7fc00000))

// fmax and fmin would drop a NaN, and so would hide that training has diverged.
__device__ inline real maximum(real a, real b) { return a < b || b != b ? b : a; }
__device__ inline real minimum(real a, real b) { return a > b || b != b ? b : a; }

// N neighbouring values that one instruction loads or stores, like a float4.
template <int N> struct alignas(N * sizeof(real) < 16 ? N * sizeof(real) : 16) Pack {
    real at[N];
};

// An array that takes no memory, and holds 0, 1, 2 and so on.
struct Counting {
    __device__ unsigned operator[](size_t index) const { return index; }
};

// An array whose one element is the sum of N values. Every reader adds them in the same order.
template <int N> struct Total {
    const real* parts;

    __device__ real operator[](int) const {
        real total = 0;
        #pragma unroll
        for (int n = 0; n < N; ++n) total += parts[n];
        return total;
    }
};

// An operand of a product gives a thread REACH of its rows or columns, STEP terms at a time.
// Places from `end` on repeat an earlier one. So no load has a guard, and none waits for another.

// An operand whose terms are neighbours in memory.
template <int DEPTH, int REACH, int STEP> struct AlongRows {
    const real* rows[REACH];

    __device__ AlongRows(const real* matrix, int first, int end) {
        #pragma unroll
        for (int n = 0; n < REACH; ++n) rows[n] = matrix + (size_t)min(first + n, end - 1) * DEPTH;
    }

    __device__ void load(int term, real (&values)[REACH][STEP]) const {
        #pragma unroll
        for (int n = 0; n < REACH; ++n) {
            const Pack<STEP> pack = *(const Pack<STEP>*)(rows[n] + term);
            #pragma unroll
            for (int k = 0; k < STEP; ++k) values[n][k] = pack.at[k];
        }
    }
};

// An operand whose terms lie down its columns.
template <int COLUMNS, int REACH, int STEP> struct DownColumns {
    static constexpr int PACK = (COLUMNS | REACH) & -(COLUMNS | REACH);  // a power of 2 dividing both
    const real* columns[REACH / PACK];

    __device__ DownColumns(const real* matrix, int first, int end) {
        #pragma unroll
        for (int n = 0; n < REACH; n += PACK) columns[n / PACK] = matrix + min(first + n, end - PACK);
    }

    __device__ void load(int term, real (&values)[REACH][STEP]) const {
        #pragma unroll
        for (int k = 0; k < STEP; ++k) {
            #pragma unroll
            for (int n = 0; n < REACH; n += PACK) {
                const real* const start = columns[n / PACK] + (size_t)term * COLUMNS;
                const Pack<PACK> pack = *(const Pack<PACK>*)(start + k * COLUMNS);
                #pragma unroll
                for (int p = 0; p < PACK; ++p) values[n + p][k] = pack.at[p];
            }
        }
    }
};

// A column sum is a product whose left operand is this row of ones.
struct Ones {
    __device__ void load(int, real (&values)[1][1]) const { values[0][0] = 1; }
};

// One thread's part of ROWS by 4 sums. The sums' terms are dealt out to PARTS threads in turn.
template <int ROWS, int DEPTH, int STEP, int PARTS> struct PartialSums {
    static constexpr int TURNS = DEPTH / STEP / PARTS, LEFT_OVER = DEPTH / STEP % PARTS;
    static constexpr int UNROLL = 32 / sizeof(real) / STEP;  // so that many loads are under way
    Pack<4> sums[ROWS] = {};

    template <class Left, class Right>
    __device__ PartialSums(const Left& left, const Right& right, int part) {
        // Only some threads have one more turn. All take it, since a branch would delay the loads.
        if (LEFT_OVER) {
            add(left, right, (TURNS * PARTS + min(part, LEFT_OVER - 1)) * STEP);
            #pragma unroll
            for (int n = 0; n < ROWS * 4; ++n)
                sums[n / 4].at[n % 4] = part < LEFT_OVER ? sums[n / 4].at[n % 4] : 0;
        }
        #pragma unroll UNROLL
        for (int turn = 0; turn < TURNS; ++turn) add(left, right, (turn * PARTS + part) * STEP);
    }

    template <class Left, class Right>
    __device__ void add(const Left& left, const Right& right, int term) {
        real lefts[ROWS][STEP], rights[4][STEP];
        left.load(term, lefts);
        right.load(term, rights);
        #pragma unroll
        for (int n = 0; n < STEP * ROWS * 4; ++n) {
            const int k = n / (ROWS * 4), row = n / 4 % ROWS, column = n % 4;
            sums[row].at[column] += lefts[row][k] * rights[column][k];
        }
    }

    // Store the sums, with their rows `gap` packs apart.
    __device__ void store(real* first, int gap) const {
        #pragma unroll
        for (int row = 0; row < ROWS; ++row) ((Pack<4>*)first)[row * gap] = sums[row];
    }
};
