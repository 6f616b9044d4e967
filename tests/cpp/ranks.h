// Runs part of a test as real processes. Each is this program again, started on the same test; it
// skips earlier calls, runs the one that it was started for, and exits.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

/// The variables that a launcher sets for a rank. MASTER_ADDR is unset unless it is among them;
/// MASTER_PORT is always a free port.
using Launcher = std::function<std::vector<std::string>(int rank, int ranks)>;
std::vector<std::string> torchrun(int rank, int ranks);

/// Fails the test unless `body` passes on every rank.
void on_ranks(int ranks, const std::function<void()>& body, const Launcher& launcher = torchrun);

/// False in a rank, whose code outside `body` must check nothing.
bool in_parent();

/// A path in a folder that the test and its ranks share.
std::filesystem::path shared(const std::string& name);
