// What tests of all kinds share. They run from the repository's root.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

using Indices = std::vector<int64_t>;

inline Indices range(int64_t size) {
  Indices all(static_cast<size_t>(size));
  std::iota(all.begin(), all.end(), 0);
  return all;
}

inline Indices sorted(Indices indices) {
  std::ranges::sort(indices);
  return indices;
}

/// Whether `call` throws an `Error` whose message holds all the words.
template <typename Error = std::invalid_argument, typename Call>
testing::AssertionResult throws(const Call& call, std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const Error& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "no \"" << word << "\" in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

inline std::string read_file(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

inline void write_file(const std::filesystem::path& path, std::string_view contents) {
  std::ofstream(path, std::ios::binary) << contents;
}

class Folder {
 public:
  Folder() {
    std::string name = std::filesystem::temp_directory_path() / "samestep é XXXXXX";
    path_ = mkdtemp(name.data());
  }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// A line of tests/data/v1/known_answers.txt: words, "=", and the expected words.
struct KnownAnswer {
  std::string line;
  std::vector<std::string> words;
  std::vector<uint64_t> expected;

  uint64_t seed(size_t i) const { return std::stoull(words.at(i)); }
  int64_t integer(size_t i) const { return std::stoll(words.at(i)); }

  /// A word of numbers with commas between them.
  template <typename Number>
  std::vector<Number> list(size_t i) const {
    std::vector<Number> numbers;
    std::istringstream in(words.at(i));
    for (Number number{}; in >> number; in.ignore()) {
      numbers.push_back(number);
    }
    return numbers;
  }
};

inline std::vector<KnownAnswer> known_answers(std::string_view kind) {
  std::vector<KnownAnswer> answers;
  std::istringstream lines(read_file("tests/data/v1/known_answers.txt"));
  for (std::string line; std::getline(lines, line);) {
    std::istringstream in(line);
    std::string word;
    if (!(in >> word) || word != kind) {
      continue;
    }
    KnownAnswer& answer =
        answers.emplace_back(KnownAnswer{.line = line, .words = {}, .expected = {}});
    while (in >> word && word != "=") {
      answer.words.push_back(word);
    }
    for (uint64_t value = 0; in >> value;) {
      answer.expected.push_back(value);
    }
  }
  EXPECT_FALSE(answers.empty()) << "no known answers for " << kind
                                << "; run from the repository's root";
  return answers;
}
