#include "runtime/host_team.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>

namespace kt {
namespace {

// A forked child inherits the runtime's record of the threads, but not the threads.
std::atomic<pid_t> allowed_process = 0;

template <class Function>
bool find_function(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  return function != nullptr;
}

}  // namespace

void allow_host_team() { allowed_process = getpid(); }

HostTeam::HostTeam() {
  // LLVM's and Intel's runtimes have GCC's entry point too.
  if (find_function(max_threads_, "omp_get_max_threads") && find_function(thread_number_, "omp_get_thread_num") &&
      find_function(in_parallel_, "omp_in_parallel") && find_function(binding_, "omp_get_proc_bind")) {
    find_function(parallel_, "GOMP_parallel");
  }
}

// Any thread but the main one would start a second team.
bool HostTeam::has(int threads) const {
  return parallel_ != nullptr && gettid() == allowed_process && max_threads_() == threads && in_parallel_() == 0 &&
         binding_() == 0;
}

void HostTeam::run(const std::function<void(int)>& body) const {
  auto enter = [&] { body(thread_number_()); };
  parallel_([](void* function) { (*static_cast<decltype(enter)*>(function))(); }, &enter, 0, 0);
}

}  // namespace kt
