/* How the threads of a parallel region share a loop's iterations. */
#pragma once

#ifdef _OPENMP
#ifdef __cplusplus
extern "C" {
#endif
int omp_get_max_threads(void);
int omp_get_num_threads(void);
int omp_get_thread_num(void);
void omp_set_num_threads(int);
int pthread_atfork(void (*)(void), void (*)(void), void (*)(void));
#ifdef __cplusplus
}
#endif

/* A forked child has none of its parent's threads, and GNU's runtime would wait for them. */
static void tir_go_serial(void) { omp_set_num_threads(1); }
__attribute__((constructor)) static void tir_watch_forks(void) {
  pthread_atfork(0, 0, tir_go_serial);
}
#else
#define omp_get_max_threads() 1
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#endif

/* Each thread starts on a run of iterations of its own, so that it meets again the rows that it
 * wrote in the last loop, and the weights that it has prefetched. When that is used up, it helps
 * with the other runs. OpenMP has no such schedule. */
enum { TIR_MOST_RUNS = 16, TIR_CHUNKS_IN_RUN = 16 };

/* For all threads: how many iterations of each run are taken. Each count has a cache line. */
typedef struct {
  i64 taken[TIR_MOST_RUNS][8] __attribute__((aligned(64)));
} tir_Runs;

/* For one thread: the iterations that it has now, and how many runs it has found empty. */
typedef struct {
  i64 first, stop, emptied;
} tir_Chunk;

/* Gives this thread its next chunk of `count` iterations, or returns 0. Inlined, it would take
 * registers from the loop. */
__attribute__((noinline, unused))
static int tir_take(tir_Runs* runs, i64 count, tir_Chunk* chunk) {
  const i64 run_count = tir_min(omp_get_num_threads(), TIR_MOST_RUNS);
  const i64 length = (count + run_count - 1) / run_count;
  const i64 size = tir_max(length / TIR_CHUNKS_IN_RUN, 1);
  for (; chunk->emptied < run_count; ++chunk->emptied) {
    const i64 run = (omp_get_thread_num() + chunk->emptied) % run_count;
    const i64 end = tir_min((run + 1) * length, count);
    chunk->first = run * length + __atomic_fetch_add(runs->taken[run], size, __ATOMIC_RELAXED);
    chunk->stop = tir_min(chunk->first + size, end);
    if (chunk->first < end) return 1;
  }
  return 0;
}
