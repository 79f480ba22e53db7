// Stands in for the calls of CUDA's driver that ktiree makes. A stream is a thread that can capture and
// replay, and device memory is ordinary memory.
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { CAPTURE_UNSUPPORTED = 900, RELAXED = 2, MOST_NODES = 4096 };

typedef struct {
  void (*function)(void*);  // Or none, for a copy.
  void *target, *source;
  size_t bytes;
} Node;

typedef struct {
  int count;
  Node nodes[MOST_NODES];
} Graph;

typedef struct {
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  Graph *capturing, *running;
} Stream;

static int captures;
static _Thread_local int capture_mode;

static void* serve(void* argument) {
  Stream* stream = argument;
  pthread_mutex_lock(&stream->lock);
  for (;;) {
    while (!stream->running) pthread_cond_wait(&stream->changed, &stream->lock);
    pthread_mutex_unlock(&stream->lock);
    for (Node* node = stream->running->nodes; node < stream->running->nodes + stream->running->count; node++) {
      if (node->function) {
        node->function(node->target);
      } else {
        memcpy(node->target, node->source, node->bytes);
      }
    }
    pthread_mutex_lock(&stream->lock);
    stream->running = NULL;
    pthread_cond_broadcast(&stream->changed);
  }
}

static int record(Stream* stream, Node node) {
  if (!stream->capturing || stream->capturing->count == MOST_NODES) return 1;
  stream->capturing->nodes[stream->capturing->count++] = node;
  return 0;
}

Stream* stream_create(void) {
  Stream* stream = calloc(1, sizeof *stream);
  pthread_create(&stream->thread, NULL, serve, stream);
  return stream;
}

void stream_signal(Stream* stream, int number) { pthread_kill(stream->thread, number); }

void stream_synchronize(Stream* stream) {
  pthread_mutex_lock(&stream->lock);
  while (stream->running) pthread_cond_wait(&stream->changed, &stream->lock);
  pthread_mutex_unlock(&stream->lock);
}

void capture_begin(Stream* stream) {
  stream->capturing = calloc(1, sizeof(Graph));
  captures++;
}

Graph* capture_end(Stream* stream) {
  Graph* graph = stream->capturing;
  stream->capturing = NULL;
  captures--;
  return graph;
}

void graph_launch(Stream* stream, Graph* graph) {
  stream_synchronize(stream);
  pthread_mutex_lock(&stream->lock);
  stream->running = graph;
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&stream->lock);
}

int cuStreamIsCapturing(Stream* stream, int* status) {
  *status = stream->capturing != NULL;
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  int former = capture_mode;
  capture_mode = *mode;
  *mode = former;
  return 0;
}

int cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
  if (captures && capture_mode != RELAXED) return CAPTURE_UNSUPPORTED;
  return posix_memalign(address, 4096, bytes);
}

int cuMemcpyAsync(uint64_t target, uint64_t source, size_t bytes, Stream* stream) {
  return record(stream, (Node){NULL, (void*)target, (void*)source, bytes});
}

int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  return record(stream, (Node){function, argument, NULL, 0});
}
