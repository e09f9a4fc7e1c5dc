/* fulmen's kernels behind a C ABI, for C99 and later on 64-bit machines. docs/kernels.md is the manual.
 *
 * - The caller owns all memory: caches, inputs, outputs and scratch. No call keeps a pointer to any of it.
 * - Only creating a context, a failure and the "reference" path allocate. No exception leaves the library.
 * - Start each struct as zeros, and set struct_size to its sizeof. A field left at zero takes its stated default.
 * - Arrays are dense and row-major. An output overlaps no input.
 * - With a "cuda" context, arrays, caches, scratch and nan_scores are device memory, and a call returns once its
 * kernels are queued. The structs stay on the host. docs/cuda.md has the rest. */

#ifndef FULMEN_FULMEN_H
#define FULMEN_FULMEN_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C */

#include <stdint.h>

#define FULMEN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions ---- */

/* A new minor version only adds calls, constants, and fields at the end of structs. */
#define FULMEN_ABI_MAJOR 1
#define FULMEN_ABI_MINOR 2
#define FULMEN_ABI_VERSION (FULMEN_ABI_MAJOR * 1000 + FULMEN_ABI_MINOR)

/* The FULMEN_ABI_VERSION of the library that is loaded. */
FULMEN_API int32_t fulmen_abi_version(void);
/* Its release, such as "0.1.0". */
FULMEN_API const char* fulmen_version(void);

/* ---- Errors ---- */

typedef int32_t fulmen_status;
enum {
  FULMEN_OK = 0,
  /* After one of these four, the outputs and the caches are as they were. */
  FULMEN_INVALID_ARGUMENT = 1,
  FULMEN_SCRATCH_TOO_SMALL = 2,
  FULMEN_UNSUPPORTED = 3, /* a struct sets a field that this library is too old to know */
  FULMEN_BUSY = 4,        /* the context is in another call */
  /* After one of these, the outputs may be partly written. */
  FULMEN_BAD_PARALLEL_FOR = 5, /* the caller's parallel_for broke its contract */
  FULMEN_OUT_OF_MEMORY = 6,
  FULMEN_INTERNAL_ERROR = 7,
  FULMEN_GPU_ERROR = 8 /* the GPU, its driver or its kernels are missing, or have failed */
};

/* The constant's name, such as "FULMEN_BUSY". Never null. */
FULMEN_API const char* fulmen_status_name(fulmen_status status);
/* What was wrong in this thread's latest failed call, or "". Valid until its next one. */
FULMEN_API const char* fulmen_last_error(void);

/* ---- Contexts ---- */

/* What calls run on: threads and an instruction set. One call at a time; give each calling thread its own. */
typedef struct fulmen_context fulmen_context;

typedef void (*fulmen_task)(void* job, int64_t index, int64_t worker);
/* Calls task(job, index, worker) once for each index below `count`, and returns when all have ended. `worker` is below
 * the context's threads, and no two tasks that run at once share one. Lower indices are longer: start them first. */
typedef void (*fulmen_parallel_for)(void* user, int64_t count, fulmen_task task, void* job);

typedef struct fulmen_context_options {
  int64_t struct_size;
  int64_t threads;                  /* default: every core that the process may use; required with parallel_for */
  const char* isa;                  /* a kernel path, or "cuda"; default: the best that FULMEN_ISA allows */
  fulmen_parallel_for parallel_for; /* default: the context starts its own threads */
  void* user;                       /* passed to parallel_for */
  int64_t device;                   /* for "cuda": its number */
} fulmen_context_options;

/* `options` may be null. On a failure *context is null. */
FULMEN_API fulmen_status fulmen_context_create(const fulmen_context_options* options, fulmen_context** context);
/* Accepts null. */
FULMEN_API void fulmen_context_destroy(fulmen_context* context);
/* These give 0 and "" for null. */
FULMEN_API int64_t fulmen_context_threads(const fulmen_context* context);
FULMEN_API const char* fulmen_context_isa(const fulmen_context* context);
/* The cudaStream_t that a "cuda" context's later calls use. At first it is the legacy default stream. */
FULMEN_API fulmen_status fulmen_context_set_stream(fulmen_context* context, void* stream);

/* ---- Caches ----
 * A cache is a pool of equal pages. Slot s is row s % page_size of page s / page_size. docs/formats.md gives the bytes.
 */

enum {
  FULMEN_KEY_FP8 = 1,
  FULMEN_KEY_MXFP4 = 2,
  FULMEN_KEY_NVFP4 = 3,
  FULMEN_KEY_FP8_UNSCALED = 4,
  FULMEN_KEY_BF16 = 5,
  FULMEN_KEY_FP32 = 6,
  FULMEN_KEY_INT8 = 7 /* since ABI 1.2 */
};

/* The indexer's keys, laid out as in vLLM and DeepGEMM. */
typedef struct fulmen_key_cache {
  int64_t struct_size;
  void* data;
  int64_t pages;
  int64_t page_size;   /* rows in a page */
  int64_t page_stride; /* bytes; default: no gap between pages */
  int64_t dtype;       /* FULMEN_KEY_* */
  int64_t dim;         /* a multiple of 32 */
} fulmen_key_cache;

enum {
  FULMEN_KV_BF16 = 101,
  FULMEN_KV_FP32 = 102,
  FULMEN_KV_FP8 = 103,
  FULMEN_KV_FP8_DS_MLA = 104,
  FULMEN_KV_FP8_DS_V4 = 105
};

/* The rows that attention reads. */
typedef struct fulmen_kv_cache {
  int64_t struct_size;
  void* data;
  int64_t pages;
  int64_t page_size;
  int64_t page_stride;
  int64_t dtype;    /* FULMEN_KV_* */
  int64_t width;    /* values in a row */
  int64_t rope_dim; /* the trailing values that FP8_DS_MLA and FP8_DS_V4 keep in bf16 */
} fulmen_kv_cache;

/* The bytes that `data` must hold. These read every field but `data`. */
FULMEN_API fulmen_status fulmen_key_cache_bytes(const fulmen_key_cache* cache, int64_t* bytes);
FULMEN_API fulmen_status fulmen_kv_cache_bytes(const fulmen_kv_cache* cache, int64_t* bytes);

/* Says where each query row's positions lie. Entries past a row's length are never read. */
typedef struct fulmen_page_table {
  int64_t struct_size;
  const int32_t* pages; /* [requests, width] */
  int64_t requests;     /* default: 1 */
  int64_t width;
  const int32_t* row_request; /* [rows]; default: every row uses the only request, or row r uses request r */
} fulmen_page_table;

typedef struct fulmen_store_keys_params {
  int64_t struct_size;
  const fulmen_key_cache* cache;
  const float* values;  /* [rows, dim] */
  const int64_t* slots; /* [rows]; a negative one is skipped */
  int64_t rows;
} fulmen_store_keys_params;

typedef struct fulmen_store_kv_params {
  int64_t struct_size;
  const fulmen_kv_cache* cache;
  const float* values;  /* [rows, width] */
  const int64_t* slots; /* [rows]; a negative one is skipped */
  int64_t rows;
} fulmen_store_kv_params;

/* These quantise rows into their slots. They run on the calling thread and need no scratch. */
FULMEN_API fulmen_status fulmen_store_keys(fulmen_context* context, const fulmen_store_keys_params* params);
FULMEN_API fulmen_status fulmen_store_kv(fulmen_context* context, const fulmen_store_kv_params* params);

/* ---- The indexer and attention ----
 * Each call has a *_scratch call that gives its scratch_bytes. That figure does not depend on the rows, the lengths or
 * the size of the cache, so ask once. Scratch needs no alignment and no initial contents, and calls may share it. */

/* score[t, s] = sum over h of weights[t, h] * relu(query[t, h] . key[s]), defined in float64 on the quantised query and
 * keys. A row gets its k best positions. Ties go to the lowest position, and a NaN score is never selected. */
typedef struct fulmen_select_params {
  int64_t struct_size;
  const float* queries;   /* [rows, heads, dim]; quantised like the keys */
  const float* weights;   /* [rows, heads]; unused with a block_size */
  const int32_t* lengths; /* [rows]; a row sees the positions below its length */
  int64_t rows;
  int64_t heads;
  const fulmen_key_cache* keys;
  const fulmen_page_table* table; /* default: position p is slot p */
  /* Above 0, MiniMax M3's scorer: each head is a group that selects k blocks for itself, and a block scores its largest
   * plain dot product. By default there is one group. */
  int64_t block_size;
  int64_t k;
  int64_t keep_first; /* a row's first and last positions (or blocks), taken without a score; they count towards k */
  int64_t keep_last;
  int32_t* selected;   /* output [rows, groups, k]: ascending, then -1 */
  int64_t* nan_scores; /* optional output: how many visible scores were NaN */
  void* scratch;
  int64_t scratch_bytes;
} fulmen_select_params;

/* Reads heads, the keys' dtype and dim, block_size, k, keep_first and keep_last. *bytes gives full speed. Down to
 * *least_bytes (which may be null) the result is the same, on fewer rows at once and at last on fewer threads. */
FULMEN_API fulmen_status fulmen_select_scratch(const fulmen_context* context, const fulmen_select_params* params,
                                               int64_t* bytes, int64_t* least_bytes);
/* Scores and selects in one pass, without a score matrix. */
FULMEN_API fulmen_status fulmen_select(fulmen_context* context, const fulmen_select_params* params);

typedef struct fulmen_top_k_params {
  int64_t struct_size;
  const float* scores;    /* [rows, columns] */
  const int32_t* lengths; /* [rows]; default: every column is visible */
  int64_t rows;
  int64_t columns;
  int64_t row_stride; /* floats; default: columns */
  int64_t k;
  int32_t* selected;   /* output [rows, k]: ascending, then -1 */
  int64_t* nan_scores; /* optional output */
  void* scratch;
  int64_t scratch_bytes;
} fulmen_top_k_params;

/* Reads k. */
FULMEN_API fulmen_status fulmen_top_k_scratch(const fulmen_context* context, const fulmen_top_k_params* params,
                                              int64_t* bytes);
/* Selects from given scores, by the rules of fulmen_select. */
FULMEN_API fulmen_status fulmen_top_k(fulmen_context* context, const fulmen_top_k_params* params);

/* The fields up to block_size are those of fulmen_select_params. */
typedef struct fulmen_scores_params {
  int64_t struct_size;
  const float* queries;
  const float* weights;
  const int32_t* lengths;
  int64_t rows;
  int64_t heads;
  const fulmen_key_cache* keys;
  const fulmen_page_table* table;
  int64_t block_size;
  int64_t columns; /* at least the longest row's positions, or blocks */
  float* scores;   /* output [rows, groups, columns]; -inf past a row's length */
  void* scratch;
  int64_t scratch_bytes;
} fulmen_scores_params;

/* Reads heads, the keys' dtype and dim, and block_size. */
FULMEN_API fulmen_status fulmen_scores_scratch(const fulmen_context* context, const fulmen_scores_params* params,
                                               int64_t* bytes);
/* Each defined score, rounded to float32. It is for checking, and much slower than fulmen_select. */
FULMEN_API fulmen_status fulmen_scores(fulmen_context* context, const fulmen_scores_params* params);

/* out[t, h] = sum over selected s of softmax_s(scale * query[t, h] . key[s]) * value[s].
 * KV head j's key starts at j * key_dim in a cache row, and its value at value_offset + j * value_dim. So for MLA,
 * key_dim is the row's width and value_dim the latent's rank. With nothing selected, out is 0 and log_sum_exp -inf. */
typedef struct fulmen_sparse_attention_params {
  int64_t struct_size;
  const float* queries;   /* [rows, heads, key_dim]; head h uses KV head h * kv_heads / heads */
  const int32_t* lengths; /* [rows] */
  int64_t rows;
  int64_t heads;
  const fulmen_kv_cache* cache;
  const fulmen_page_table* table; /* default: position p is slot p */
  int64_t kv_heads;               /* default: 1 */
  int64_t key_dim;
  int64_t value_dim;
  int64_t value_offset;
  const int32_t* selected; /* [rows, groups, k]; negative entries are skipped; default: every visible position */
  int64_t k;
  int64_t groups;     /* default: 1; kv_heads where each KV head has its own selection */
  int64_t unit;       /* default: 1; entry b stands for the visible positions of b * unit .. b * unit + unit - 1 */
  double scale;       /* required; it is rounded to float32 */
  float* out;         /* output [rows, heads, value_dim] */
  float* log_sum_exp; /* optional output [rows, heads], natural log */
  void* scratch;
  int64_t scratch_bytes;
  /* 1 lets queries, softmax weights and decoded fp8 rows be rounded to bf16. A GPU needs it to use its tensor cores. */
  int64_t allow_bf16;
} fulmen_sparse_attention_params;

/* Reads key_dim and value_dim. */
FULMEN_API fulmen_status fulmen_sparse_attention_scratch(const fulmen_context* context,
                                                         const fulmen_sparse_attention_params* params, int64_t* bytes);
FULMEN_API fulmen_status fulmen_sparse_attention(fulmen_context* context, const fulmen_sparse_attention_params* params);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
