/* Convolutions and dense layers in 16-bit fixed point, for CPUs with AVX2 or AVX-512. fixed_point.py is the interface.
 *
 * AVX2 multiplies twice as many 16-bit integers a cycle as floats. Inputs and results are floats. Each operand is
 * scaled by its L2 norm before it is rounded, so by Cauchy-Schwarz no 32-bit sum can overflow. NaN and infinity
 * reach the result through the scales.
 *
 * A layer takes `items` of `size` values: images, or rows. At each of its `positions` it multiplies the values at
 * rows[position] + columns[tap] by a [taps, outputs] matrix. Taps 2i and 2i + 1 must lie side by side, and outputs
 * come in panels of 16.
 */
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { PANEL = 16 };
enum { LINEAR, RELU, ELU, TANH, ADD }; /* The epilogue of a matmul. ADD accumulates into the output. */
static const float SHORT_NORM = 32000, LONG_NORM = 65000; /* Their product, with rounding, is under 2^31. */
static const float MIN_SQUARES = 1e-30f;

typedef struct {
    int64_t items, size, channels, positions, taps, outputs, pixels, activation, threads;
    const int32_t *rows, *columns;
} Layer;

/* The left operand. Its pair j of row i is at values + rows[i] + pairs[j], and is worth scales[i] times that. */
typedef struct {
    const int16_t *values;
    const int32_t *rows, *pairs;
    const float *scales;
    int64_t row_count, pair_count;
} Left;

/* The right operand, as `pack` makes it: [panels, pairs, 16], with a scale for each column. */
typedef struct {
    const int32_t *values;
    const float *scales;
    int64_t width;
} Right;

/* Element (i, j) goes to values + rows[i] + columns[j], or to j if there are no columns. */
typedef struct {
    float *values;
    const int32_t *rows, *columns;
    const float *bias;
    int64_t epilogue;
} Result;

static int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }

/* A tile is the sums of TILE rows by up to SPAN panels, as [panel, row, 16]. They are integers, so all CPUs agree.
 * Without inline assembly, the compiler would reorder the products and run out of registers. */
#ifdef __AVX512BW__
enum { TILE = 8, SPAN = 2 };
#define EACH_ROW(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)
#define BEGIN(r) __m512i low##r = _mm512_setzero_si512(), high##r = low##r; const int16_t *row##r = rows[r];
#ifdef __AVX512VNNI__
#define BY_TWO(r)                                                                                           \
    __asm__("vpbroadcastd %3, %2\n vpdpwssd %4, %2, %0\n vpdpwssd %5, %2, %1"                               \
            : "+v"(low##r), "+v"(high##r), "=&v"(x)                                                         \
            : "m"(*(const int16_t(*)[2])(row##r + at)), "v"(low), "v"(high));
#define BY_ONE(r) __asm__("vpdpwssd %1%{1to16%}, %2, %0" : "+v"(low##r) : "m"(*(const int16_t(*)[2])(row##r + at)), "v"(low));
#else
#define BY_TWO(r)                                                                                           \
    __asm__("vpbroadcastd %4, %2\n vpmaddwd %5, %2, %3\n vpmaddwd %6, %2, %2\n vpaddd %3, %0, %0\n"         \
            "vpaddd %2, %1, %1"                                                                             \
            : "+v"(low##r), "+v"(high##r), "=&v"(x), "=&v"(y)                                               \
            : "m"(*(const int16_t(*)[2])(row##r + at)), "v"(low), "v"(high));
#define BY_ONE(r)                                                                                           \
    __asm__("vpbroadcastd %2, %1\n vpmaddwd %3, %1, %1\n vpaddd %1, %0, %0"                                 \
            : "+v"(low##r), "=&v"(x)                                                                        \
            : "m"(*(const int16_t(*)[2])(row##r + at)), "v"(low));
#endif
#define END(r) _mm512_storeu_si512(sums + 2 * r, low##r), _mm512_storeu_si512(sums + 2 * (TILE + r), high##r);

__attribute__((noinline)) static void tile(const int16_t *const *rows, const int32_t *pairs, int64_t count,
                                           const int32_t *panel, int64_t panels, __m256i *sums) {
    EACH_ROW(BEGIN)
    const int32_t *end = pairs + count;
    if (panels == 2)
        for (; pairs < end; panel += PANEL) {
            int64_t at = *pairs++;
            __m512i x, y, low = _mm512_loadu_si512(panel), high = _mm512_loadu_si512(panel + count * PANEL);
            EACH_ROW(BY_TWO)
        }
    else
        for (; pairs < end; panel += PANEL) {
            int64_t at = *pairs++;
            __m512i x, low = _mm512_loadu_si512(panel);
            EACH_ROW(BY_ONE)
        }
    EACH_ROW(END)
}
#else
enum { TILE = 6, SPAN = 1 };
#define EACH_ROW(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5)
#define BEGIN(r) __m256i low##r = _mm256_setzero_si256(), high##r = low##r; const int16_t *row##r = rows[r];
#define MULTIPLY(r)                                                                                         \
    __asm__("vpbroadcastd %4, %2\n vpmaddwd %5, %2, %3\n vpmaddwd %6, %2, %2\n vpaddd %3, %0, %0\n"         \
            "vpaddd %2, %1, %1"                                                                             \
            : "+x"(low##r), "+x"(high##r), "=&x"(x), "=&x"(y)                                               \
            : "m"(*(const int16_t(*)[2])(row##r + at)), "x"(low), "x"(high));
#define END(r) sums[2 * r] = low##r, sums[2 * r + 1] = high##r;

__attribute__((noinline)) static void tile(const int16_t *const *rows, const int32_t *pairs, int64_t count,
                                           const int32_t *panel, int64_t panels, __m256i *sums) {
    EACH_ROW(BEGIN)
#pragma GCC unroll 2
    for (int64_t j = 0; j < count; j++, panel += PANEL) {
        int64_t at = pairs[j];
        __m256i x, y, low = _mm256_loadu_si256((const void *)panel), high = _mm256_loadu_si256((const void *)(panel + 8));
        EACH_ROW(MULTIPLY)
    }
    EACH_ROW(END)
}
#endif

/* exp(x) for x <= 0, as 2^n exp(f), with |f| at max64 ln(2) / 2, where five terms leave an error of 3e-6. */
static inline __m256 exponential(__m256 x) {
    __m256 low = _mm256_max_ps(_mm256_set1_ps(-30), x);
    __m256i n = _mm256_cvtps_epi32(low * (float)M_LOG2E);
    __m256 f = low - _mm256_cvtepi32_ps(n) * (float)M_LN2;
    __m256 series = 1 + f * (1 + f * (1.f / 2 + f * (1.f / 6 + f * (1.f / 24 + f * (1.f / 120)))));
    return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(series), _mm256_slli_epi32(n, 23)));
}

/* The min and max instructions propagate a NaN only from their second operand. */
static inline __m256 activate(__m256 x, int64_t activation) {
    const __m256 zero = _mm256_setzero_ps(), sign = _mm256_set1_ps(-0.f);
    if (activation == RELU) return _mm256_max_ps(zero, x);
    if (activation == ELU) return _mm256_max_ps(zero, x) + (exponential(_mm256_min_ps(zero, x)) - 1);
    if (activation != TANH) return x;
    __m256 e = exponential(_mm256_or_ps(sign, x + x));
    return _mm256_or_ps(_mm256_and_ps(sign, x), (1 - e) / (1 + e));
}

static void multiply(Left a, Right b, Result out) {
    for (int64_t first = 0; first < b.width; first += SPAN * PANEL)
        for (int64_t i = 0; i < a.row_count; i += TILE) {
            const int16_t *rows[TILE];
            __m256i sums[2 * TILE * SPAN] __attribute__((aligned(64)));
            const int64_t count = min64(TILE, a.row_count - i), panels = min64(SPAN, (b.width - first) / PANEL);
            for (int r = 0; r < TILE; r++) rows[r] = a.values + a.rows[i + (r < count ? r : 0)];
            tile(rows, a.pairs, a.pair_count, b.values + first * a.pair_count, panels, sums);
            for (int64_t p = 0; p < panels; p++) {
                const int64_t j = first + p * PANEL;
                float *corner = out.values + (out.columns ? out.columns[j] : j);
                for (int r = 0; r < count; r++)
                    for (int half = 0; half < PANEL; half += 8) {
                        float *to = corner + out.rows[i + r] + half;
                        __m256 scale = _mm256_loadu_ps(b.scales + j + half) * a.scales[i + r];
                        __m256 base = _mm256_loadu_ps(out.epilogue == ADD ? to : out.bias + j + half);
                        __m256 x = _mm256_cvtepi32_ps(sums[2 * (p * TILE + r) + half / 8]) * scale + base;
                        _mm256_storeu_ps(to, activate(x, out.epilogue));
                    }
            }
        }
}

/* Quantise a multiple of 16 values with one shared scale, and return that scale. */
static float quantize(const float *x, int64_t count, int16_t *out) {
    __m256 squares[2] = {0}, peaks = {0};
    for (int64_t i = 0; i < count; i += PANEL) {
        __m256 a = _mm256_loadu_ps(x + i), b = _mm256_loadu_ps(x + i + 8);
        a *= a, b *= b;
        squares[0] += a, squares[1] += b;
        peaks = _mm256_max_ps(peaks, _mm256_max_ps(a, b));
    }
    float sum = 0, peak = 0;
    for (int i = 0; i < 8; i++) sum += squares[0][i] + squares[1][i], peak = peaks[i] > peak ? peaks[i] : peak;
    float by_norm = sqrtf(sum + MIN_SQUARES) / LONG_NORM, by_peak = sqrtf(peak) / SHORT_NORM;
    float scale = by_peak > by_norm ? by_peak : by_norm, inverse = 1 / scale;
    for (int64_t i = 0; i < count; i += PANEL) {
        __m256i a = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i) * inverse);
        __m256i b = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i + 8) * inverse);
        _mm256_storeu_si256((void *)(out + i), _mm256_permute4x64_epi64(_mm256_packs_epi32(a, b), 0xd8));
    }
    return scale;
}

/* Quantise x [items, height, width] with a scale for each column, and interleave each even item with the next one.
 * The steps are the output strides of the item pairs, the rows and the panels. */
static void quantize_pairs(const float *x, int64_t items, int64_t height, int64_t width, int32_t *out, int64_t pair_step,
                           int64_t row_step, int64_t panel_step, float *restrict scales) {
    float inverses[width];
    for (int64_t j = 0; j < width; j++) scales[j] = MIN_SQUARES;
    for (int64_t i = 0; i < items * height; i++)
        for (int64_t j = 0; j < width; j++) scales[j] += x[i * width + j] * x[i * width + j];
    for (int64_t j = 0; j < width; j++) inverses[j] = 1 / (scales[j] = sqrtf(scales[j]) / SHORT_NORM);
    for (int64_t item = 0; item < items; item += 2)
        for (int64_t i = 0; i < height; i++) {
            const float *even = x + (item * height + i) * width, *odd = even + height * width;
            int32_t *to = out + item / 2 * pair_step + i * row_step;
            for (int64_t j = 0; j < width; j += 8) {
                __m256 inverse = _mm256_loadu_ps(inverses + j);
                __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(even + j) * inverse), high = _mm256_setzero_si256();
                if (item + 1 < items) high = _mm256_slli_epi32(_mm256_cvtps_epi32(_mm256_loadu_ps(odd + j) * inverse), 16);
                _mm256_storeu_si256((void *)(to + j / PANEL * panel_step + j % PANEL), _mm256_blend_epi16(low, high, 0xaa));
            }
        }
}

/* Pack a [height, width] matrix as a right operand. */
void pack(const float *matrix, int64_t height, int64_t width, int32_t *out, float *scales) {
    quantize_pairs(matrix, height, 1, width, out, PANEL, 0, height / 2 * PANEL, scales);
}

/* How many items to reserve at a time: enough to fill the tiles, and few enough to stay in cache. A dense layer takes more,
 * since each group is a pass over all its weights. */
static int64_t group_size(const Layer *l, int64_t rows_wanted, int64_t multiple) {
    int64_t items = min64((rows_wanted + l->positions - 1) / l->positions, (l->positions == 1 ? 1 << 19 : 1 << 17) / l->size);
    items = min64(items, (l->items + l->threads - 1) / l->threads);
    return max64((items + multiple - 1) / multiple, 1) * multiple;
}

/* For each position of each item, item * step + the position's offset. */
static void fill_rows(int32_t *to, int64_t items, int64_t step, const Layer *l, int64_t times) {
    for (int64_t i = 0; i < items; i++)
        for (int64_t p = 0; p < l->positions; p++) *to++ = times * (i * step + l->rows[p]);
}

static void fill_steps(int32_t *to, int64_t count, int64_t step) {
    for (int64_t i = 0; i < count; i++) to[i] = i * step;
}

/* A bump allocator for a thread's index arrays and operands. A first pass with no block measures the size. */
typedef struct {
    char *block;
    int64_t used;
} Arena;

static void *reserve(Arena *arena, int64_t words) {
    arena->used += (4 * words + 63) / 64 * 64;
    return arena->block ? arena->block + arena->used - (4 * words + 63) / 64 * 64 : NULL;
}

static int allocate(Arena *arena) {
    if (arena->block) return 0;
    *arena = (Arena){aligned_alloc(64, arena->used), 0};
    return arena->block != NULL;
}

/* Write y [items, positions, outputs]. Returns nonzero if memory ran out. */
int forward(const Layer *l, const void *x, const int32_t *matrix, const float *matrix_scales, const float *bias, float *y) {
    const int64_t group = group_size(l, 96, l->positions == 1 ? TILE : 1), height = group * l->positions;
    int failed = 0;
#pragma omp parallel num_threads(l->threads) reduction(| : failed)
    {
        Arena arena = {0};
        int16_t *rounded;
        int32_t *rows, *pairs, *y_rows;
        float *scales;
        do {
            rounded = reserve(&arena, group * l->size / 2 + 1);
            rows = reserve(&arena, height), y_rows = reserve(&arena, height), scales = reserve(&arena, height);
            pairs = reserve(&arena, l->taps / 2);
        } while (allocate(&arena));
        if (!(failed = !arena.block)) {
            fill_rows(rows, group, l->size, l, 1);
            fill_steps(y_rows, height, l->outputs);
            for (int64_t j = 0; j < l->taps / 2; j++) pairs[j] = l->columns[2 * j];
        }
#pragma omp for schedule(static)
        for (int64_t first = 0; first < l->items; first += group) {
            const int64_t items = min64(group, l->items - first), size = l->size;
            if (failed) continue;
            for (int64_t i = 0; i < items; i++) {
                int16_t *restrict to = rounded + i * size;
                float scale = 1;
                if (l->pixels)
                    for (int64_t j = 0; j < size; j++) to[j] = ((const uint8_t *)x)[(first + i) * size + j];
                else
                    scale = quantize((const float *)x + (first + i) * size, size, to);
                for (int64_t p = 0; p < l->positions; p++) scales[i * l->positions + p] = scale;
            }
            multiply((Left){rounded, rows, pairs, scales, items * l->positions, l->taps / 2},
                     (Right){matrix, matrix_scales, l->outputs},
                     (Result){y + first * l->positions * l->outputs, y_rows, NULL, bias, l->activation});
        }
        free(arena.block);
    }
    return failed;
}

/* The gradient before the activation, whose derivative follows from its output. Its column sums go to `grad_bias`. */
static void activation_backward(const Layer *l, int64_t height, const float *restrict grad_y, const float *restrict y,
                                float *restrict out, float *restrict grad_bias) {
    const int64_t width = l->outputs, activation = l->activation;
    for (int64_t i = 0; i < height * width; i += width)
        for (int64_t j = 0; j < width; j += 8) {
            __m256 g = _mm256_loadu_ps(grad_y + i + j), zero = _mm256_setzero_ps();
            if (activation == RELU) g = _mm256_and_ps(g, _mm256_cmp_ps(_mm256_loadu_ps(y + i + j), zero, _CMP_NLE_UQ));
            if (activation == ELU) g *= _mm256_min_ps(zero, _mm256_loadu_ps(y + i + j)) + 1;
            if (activation == TANH) g *= 1 - _mm256_loadu_ps(y + i + j) * _mm256_loadu_ps(y + i + j);
            _mm256_storeu_ps(out + i + j, g);
            _mm256_storeu_ps(grad_bias + j, _mm256_loadu_ps(grad_bias + j) + g);
        }
}

static void interleave_pixels(const uint8_t *restrict x, int64_t items, int64_t size, int32_t *restrict out, int64_t step) {
    for (int64_t i = 0; i < items; i += 2, out += step) {
        /* A missing odd item has gradient 0, so any values will do. */
        const uint8_t *even = x + i * size, *odd = i + 1 < items ? even + size : even;
        for (int64_t j = 0; j < size; j++) out[j] = even[j] | odd[j] << 16;
    }
}

/* Each thread adds to its own [taps + 1, outputs] of `grad_weights`, whose last row is the bias's.
 * `grad_x` is written if it is not null. That needs the transposed matrix, and taps in runs of 16. */
int backward(const Layer *l, const void *x, const float *y, const float *grad_y, const int32_t *transposed,
             const float *transposed_scales, float *grad_weights, float *grad_x) {
    const int64_t group = group_size(l, 256, 2), height = group * l->positions, size = l->size, width = l->outputs;
    const int64_t per_item = l->positions * width, pair_step = size + PANEL; /* A power of 2 would cause cache conflicts. */
    int failed = 0;
#pragma omp parallel num_threads(l->threads) reduction(| : failed)
    {
        float *thread_grad = grad_weights + omp_get_thread_num() * (l->taps + 1) * width;
        Arena arena = {0};
        int16_t *g_rounded;
        int32_t *x_paired, *g_paired, *taps, *x_pairs, *weight_rows, *g_rows, *g_pairs, *x_rows;
        float *g, *x_scales, *tap_scales, *g_scales, *row_scales;
        do {
            x_paired = reserve(&arena, group / 2 * pair_step), x_pairs = reserve(&arena, height / 2);
            g = reserve(&arena, height * width), g_paired = reserve(&arena, height * width / 2);
            g_rounded = reserve(&arena, height * width / 2), g_pairs = reserve(&arena, width / 2);
            g_scales = reserve(&arena, width);
            taps = reserve(&arena, l->taps), weight_rows = reserve(&arena, l->taps), tap_scales = reserve(&arena, l->taps);
            g_rows = reserve(&arena, height), x_rows = reserve(&arena, height), row_scales = reserve(&arena, height);
            x_scales = reserve(&arena, l->channels);
        } while (allocate(&arena));
        if (!(failed = !arena.block)) {
            for (int64_t k = 0; k < l->taps; k++) taps[k] = 2 * l->columns[k], tap_scales[k] = 1;
            fill_rows(x_pairs, group / 2, pair_step, l, 2);
            fill_rows(x_rows, group, size, l, 1);
            fill_steps(weight_rows, l->taps, width);
            fill_steps(g_rows, height, width);
            fill_steps(g_pairs, width / 2, 2);
        }
#pragma omp for schedule(static)
        for (int64_t first = 0; first < l->items; first += group) {
            const int64_t items = min64(group, l->items - first), pairs = (items + 1) / 2 * l->positions;
            if (failed) continue;
            activation_backward(l, items * l->positions, grad_y + first * per_item, y ? y + first * per_item : y, g,
                               thread_grad + l->taps * width);
            quantize_pairs(g, items, l->positions, width, g_paired, l->positions * PANEL, PANEL, pairs * PANEL, g_scales);
            if (l->pixels) {
                interleave_pixels((const uint8_t *)x + first * size, items, size, x_paired, pair_step);
            } else {
                quantize_pairs((const float *)x + first * size, items, size / l->channels, l->channels, x_paired,
                               pair_step, l->channels, PANEL, x_scales);
                for (int64_t k = 0; k < l->taps; k += l->channels) memcpy(tap_scales + k, x_scales, 4 * l->channels);
            }
            multiply((Left){(const int16_t *)x_paired, taps, x_pairs, tap_scales, l->taps, pairs},
                     (Right){g_paired, g_scales, width}, (Result){thread_grad, weight_rows, NULL, NULL, ADD});
            if (!grad_x) continue;
            for (int64_t i = 0; i < items; i++) {
                float scale = quantize(g + i * per_item, per_item, g_rounded + i * per_item);
                for (int64_t p = 0; p < l->positions; p++) row_scales[i * l->positions + p] = scale;
            }
            memset(grad_x + first * size, 0, 4 * items * size);
            multiply((Left){g_rounded, g_rows, g_pairs, row_scales, items * l->positions, width / 2},
                     (Right){transposed, transposed_scales, l->taps},
                     (Result){grad_x + first * size, x_rows, l->columns, NULL, ADD});
        }
        free(arena.block);
    }
    return failed;
}
