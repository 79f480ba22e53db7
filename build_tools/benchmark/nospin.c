// Preloaded into kt-kernel, whose dispatcher busy-waits and so needs a core besides its workers' own.
// Here the dispatcher sleeps until the first worker is idle, and that worker parks at once instead of
// spinning for 50 ms. The kernels are untouched. It supports one thread pool.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

static pthread_cond_t* _Atomic worker_parked_on;
static atomic_bool dispatcher_waiting;
static sem_t worker_idle;

__attribute__((constructor)) static void initialize(void) { sem_init(&worker_idle, 0, 0); }

static bool is_first_worker(void) {
  static __thread enum { UNKNOWN, FIRST, OTHER } role;
  if (role == UNKNOWN) {  // A thread gets its name some time after it starts.
    char name[17] = {0};
    prctl(PR_GET_NAME, name);
    if (!strncmp(name, "numa_", 5)) role = strstr(name, "_m_") ? FIRST : OTHER;
  }
  return role == FIRST;
}

// The first worker's clock jumps a second at every reading, which ends its spinning.
int clock_gettime(clockid_t clock, struct timespec* time) {
  static int (*real)(clockid_t, struct timespec*);
  static __thread long skew;
  if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
  const int status = real(clock, time);
  if (clock == CLOCK_REALTIME && is_first_worker()) time->tv_sec += ++skew;
  return status;
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  static int (*real)(pthread_cond_t*, pthread_mutex_t*);
  if (!real) real = dlvsym(RTLD_NEXT, "pthread_cond_wait", "GLIBC_2.3.2");
  if (is_first_worker()) {
    worker_parked_on = condition;
    if (atomic_exchange(&dispatcher_waiting, false)) sem_post(&worker_idle);
  }
  return real(condition, mutex);
}

int pthread_cond_signal(pthread_cond_t* condition) {
  static int (*real)(pthread_cond_t*);
  if (!real) real = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2");
  if (condition != worker_parked_on) return real(condition);
  worker_parked_on = NULL;
  dispatcher_waiting = true;
  const int status = real(condition);
  while (sem_wait(&worker_idle)) continue;
  return status;
}
