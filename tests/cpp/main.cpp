#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cstdlib>

#include "ranks.h"
#include "support.h"

namespace {

std::string test_name() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  return std::string(test.test_suite_name()) + "." + test.name();
}

int free_port() {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  EXPECT_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size);
  close(probe);
  return ntohs(address.sin_port);
}

/// A rank must see only its test's launcher, even when the tests themselves run under another. And
/// it must run that test, which a shard of the tests might leave to another shard.
bool is_from_a_launcher(std::string_view variable) {
  constexpr std::array kPrefixes{
      "MASTER_", "RANK=",  "WORLD_SIZE=",         "LOCAL_RANK=",       "LOCAL_WORLD_SIZE=",
      "OMPI_",   "SLURM_", "GTEST_TOTAL_SHARDS=", "GTEST_SHARD_INDEX="};
  return std::ranges::any_of(kPrefixes,
                             [&](const char* prefix) { return variable.starts_with(prefix); });
}

pid_t start(std::vector<std::string> variables) {
  std::vector<std::string> words{"/proc/self/exe", "--gtest_brief=1",
                                 "--gtest_filter=" + test_name()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!is_from_a_launcher(*entry)) {
      variables.emplace_back(*entry);
    }
  }
  const auto pointers = [](std::vector<std::string>& strings) {
    std::vector<char*> out(strings.size() + 1);
    std::ranges::transform(strings, out.begin(), [](std::string& s) { return s.data(); });
    return out;
  };
  pid_t process = 0;
  EXPECT_EQ(posix_spawn(&process, words[0].c_str(), nullptr, nullptr, pointers(words).data(),
                        pointers(variables).data()),
            0);
  return process;
}

}  // namespace

std::vector<std::string> torchrun(int rank, int ranks) {
  return {"RANK=" + std::to_string(rank), "WORLD_SIZE=" + std::to_string(ranks),
          "MASTER_ADDR=127.0.0.1"};
}

bool in_parent() {
  return std::getenv("SAMESTEP_TEST_CALL") == nullptr;
}

std::filesystem::path shared(const std::string& name) {
  if (const char* folder = std::getenv("SAMESTEP_TEST_FOLDER")) {
    return std::filesystem::path(folder) / name;
  }
  static const Folder all;
  std::filesystem::create_directories(all / test_name());
  return all / test_name() / name;
}

void on_ranks(int ranks, const std::function<void()>& body, const Launcher& launcher) {
  static std::map<std::string, int> calls;
  const std::string call = std::to_string(calls[test_name()]++);
  if (const char* wanted = std::getenv("SAMESTEP_TEST_CALL")) {
    if (call == wanted) {
      alarm(300);  // A hang fails the test.
      EXPECT_NO_THROW(body());
      std::cout.flush();
      _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    return;
  }
  const std::string port = std::to_string(free_port());
  std::vector<pid_t> processes;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<std::string> variables = launcher(rank, ranks);
    variables.insert(variables.end(),
                     {"SAMESTEP_TEST_CALL=" + call, "SAMESTEP_TEST_FOLDER=" + shared("").string(),
                      "MASTER_PORT=" + port, "GLOO_SOCKET_IFNAME=lo"});
    processes.push_back(start(variables));
  }
  for (const pid_t process : processes) {
    int status = -1;
    waitpid(process, &status, 0);
    EXPECT_EQ(status, 0) << "a rank of " << ranks << " failed in call " << call;
  }
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
