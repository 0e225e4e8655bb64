#include "runtime/runtime.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "base/buffer.h"
#include "base/process.h"

namespace kt {
namespace {

// Nodes of `cores` cores with two CPUs each; the siblings are numbered from 1000.
Machine machine_of(const std::vector<int>& ids, int cores) {
  Machine machine;
  for (const int id : ids) {
    Node node{id, cores, std::vector<int>(2 * static_cast<std::size_t>(cores))};
    std::iota(node.cpus.begin(), node.cpus.begin() + cores, id * cores);
    std::iota(node.cpus.begin() + cores, node.cpus.end(), 1000 + id * cores);
    machine.nodes.push_back(node);
  }
  return machine;
}

TEST(Placement, TheDefaultPinsOneThreadToEachCoreInItsNodesPool) {
  const PoolPlan plan = plan_pools(machine_of({0, 2}, 3), {});
  EXPECT_EQ(plan.pools, (std::vector<Pool>{{{0}, 3}, {{2}, 3}}));
  EXPECT_EQ(plan.threads, (std::vector<Affinity>{{0, {0}}, {0, {1}}, {0, {2}}, {1, {6}}, {1, {7}}, {1, {8}}}));
  EXPECT_FALSE(plan.oversubscribed);
}

TEST(Placement, AQuotaLimitsTheDefaultButNotAnExplicitCount) {
  Machine machine = machine_of({0, 1}, 8);
  machine.cpu_quota = 4.5;
  EXPECT_EQ(plan_pools(machine, {}).pools, (std::vector<Pool>{{{0}, 2}, {{1}, 2}}));
  EXPECT_EQ(plan_pools(machine, {9, 0, {}}).threads.size(), 9);
  machine.cpu_quota = 0.5;
  EXPECT_EQ(plan_pools(machine, {}).threads.size(), 1);
}

TEST(Placement, ThreadsThatDoNotFillANodeMayUseAllOfIt) {
  const Machine machine = machine_of({0}, 8);
  for (const Affinity& affinity : plan_pools(machine, {3, 0, {}}).threads)
    EXPECT_EQ(affinity.cpus, machine.nodes[0].cpus);
}

TEST(Placement, ANodeWithoutCpusIsRefusedByName) {
  EXPECT_THROW(plan_pools(machine_of({0, 2}, 2), {0, 0, {1}}), std::invalid_argument);
  EXPECT_EQ(plan_pools(machine_of({0, 2}, 2), {0, 0, {2}}).pools, (std::vector<Pool>{{{2}, 2}}));
}

TEST(Placement, AnyCountsGiveThoseThreadsAndPoolsOnTheirOwnNodes) {
  const Machine machine = machine_of({0, 1, 2, 3}, 4);
  for (const int threads : {1, 3, 16, 41}) {
    for (const int pools : {1, 2, 3, 4, 8, 50}) {
      const PoolPlan plan = plan_pools(machine, {threads, pools, {}});
      ASSERT_EQ(std::ssize(plan.threads), threads);
      ASSERT_EQ(std::ssize(plan.pools), pools);
      for (const Affinity& affinity : plan.threads) {
        for (const int cpu : affinity.cpus)
          EXPECT_EQ(std::ranges::count(plan.pools[affinity.pool].nodes, cpu % 1000 / 4), 1);
      }
    }
  }
}

TEST(Placement, SharedMemoryGoesToTheNodesOfAllPoolsAndNoOthers) {
  const Machine machine = machine_of({0, 1, 2, 3}, 2);
  EXPECT_EQ(plan_pools(machine, {0, 2, {}}).nodes_of(kAllPools), (std::vector{0, 1, 2, 3}));
  EXPECT_EQ(plan_pools(machine, {0, 2, {}}).nodes_of(1), (std::vector{1, 3}));
  EXPECT_EQ(plan_pools(machine, {0, 0, {3, 1, 3}}).nodes_of(kAllPools), (std::vector{1, 3}));
}

TEST(Runtime, LayersWithOnePlanShareARuntime) {
  const auto runtime = Runtime::get({3, 2, {}});
  EXPECT_EQ(runtime, Runtime::get({3, 2, {}}));
  EXPECT_NE(runtime, Runtime::get({3, 1, {}}));
}

// The counts are plain integers: a task run twice or a stage left early shows in them, and to a race detector.
TEST(Runtime, ConcurrentCallersRunEveryTaskOnceAndSeeEachStagesWrites) {
  constexpr int kRounds = 100;
  for (const Placement& placement : {Placement{1, 3, {}}, Placement{2, 1, {}}, Placement{7, 3, {}}}) {
    const auto runtime = Runtime::get(placement);
    Queues queues(placement.pools);
    for (Index item = 0; item < 40; ++item) queues[item % placement.pools].push_back({.item = item});
    std::vector<int> counts(40);
    const auto call = [&] {
      for (int round = 0; round < kRounds; ++round) {
        Runtime::Lease lease(*runtime);
        lease.run("test", queues, [&](Worker& worker) {
          while (const Task* task = worker.tasks.take()) {
            *reinterpret_cast<Index*>(worker.scratch) = task->item;
            if (task->item % 13 == 0) std::this_thread::yield();
            ++counts[*reinterpret_cast<volatile Index*>(worker.scratch)];
          }
        });
        ASSERT_EQ(std::ranges::count(counts, counts[0]), std::ssize(counts));
      }
    };
    std::thread other(call);
    call();
    other.join();
    EXPECT_EQ(counts[0], 2 * kRounds);
  }
}

TEST(Runtime, TeamsStartAndStopAtAnyMoment) {
  for (int round = 0; round < 50; ++round) {
    Runtime runtime(plan_pools(discover_machine(), {2 + round % 3, 1, {}}));
    std::atomic<int> done = 0;
    Runtime::Lease(runtime).for_each("test", even_tasks(round % 5, 1), [&](const Task&) { ++done; });
    EXPECT_EQ(done, round % 5);
  }
}

TEST(Buffer, FreedMemoryServesTheNextBufferOfAboutItsSize) {
  release_recycled_memory();
  const void* first = Buffer(1 << 20).as<void>();
  EXPECT_EQ(Buffer(900 << 10).as<void>(), first);
  EXPECT_NE(Buffer(512 << 10).as<void>(), first);
}

TEST(Buffer, GrowingSizesKeepTheCacheWithinTwiceThePeak) {
  release_recycled_memory();
  for (Index bytes = 64 << 10; bytes < (8 << 20); bytes += bytes / 7) {
    const std::vector<Buffer> step{Buffer(bytes), Buffer(bytes), Buffer(3 * bytes)};
  }
  const RecycledMemory totals = recycled_memory();
  EXPECT_GT(totals.cached, 0);
  EXPECT_LE(totals.live + totals.cached, 2 * totals.peak);
  release_recycled_memory();
  EXPECT_EQ(recycled_memory().cached, 0);
}

class Cgroups : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + file).parent_path());
    std::ofstream(root_ + file) << text << "\n";
  }

  std::string root_ = testing::TempDir() + "kt_cgroups_" + std::to_string(getpid());
};

TEST_F(Cgroups, TheTightestAncestorSetsTheCpuQuota) {
  write("/a/b/cpu.max", "max 100000");
  EXPECT_EQ(cgroup_cpu_quota(root_, "/a/b"), std::nullopt);
  write("/cpu.max", "800000 100000");
  write("/a/cpu.max", "250000 100000");
  EXPECT_EQ(cgroup_cpu_quota(root_, "/a/b"), 2.5);
}

TEST_F(Cgroups, VersionOneIsReadToo) {
  write("/cpu/cpu.cfs_period_us", "100000");
  write("/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(cgroup_cpu_quota(root_, "/"), std::nullopt);
  write("/cpu/cpu.cfs_quota_us", "300000");
  EXPECT_EQ(cgroup_cpu_quota(root_, "/"), 3);
}

TEST_F(Cgroups, ThePageCacheCountsAsFreeMemory) {
  write("/job/memory.max", "1000");
  write("/job/memory.current", "900");
  write("/job/memory.stat", "anon 400\ninactive_file 300\nactive_file 200");
  EXPECT_EQ(cgroup_memory_left(root_, "/job"), 600);
}

}  // namespace
}  // namespace kt
