// The trainer's command line.
#pragma once

#include <charconv>
#include <map>
#include <span>
#include <stdexcept>
#include <string>

class Flags {
 public:
  /// Takes "--name value" pairs, for the names in `defaults` only.
  Flags(std::span<char*> words, std::map<std::string, std::string> defaults)
      : values_(std::move(defaults)) {
    for (size_t i = 1; i < words.size(); i += 2) {
      if (!values_.contains(words[i]) || i + 1 == words.size()) {
        std::string usage =
            std::string("cannot use ") + words[i] + ". The flags, with their values:";
        for (const auto& [name, value] : values_) {
          usage.append("\n  ").append(name).append(" ").append(value);
        }
        throw std::invalid_argument(usage);
      }
      values_[words[i]] = words[i + 1];
    }
  }

  const std::string& text(const std::string& name) const { return values_.at(name); }

  int64_t number(const std::string& name, int64_t least = 0) const {
    const std::string& digits = text(name);
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || *end != '\0' || value < least) {
      throw std::invalid_argument(name + " must be an integer from " + std::to_string(least) +
                                  "; got " + digits + ".");
    }
    return value;
  }

 private:
  std::map<std::string, std::string> values_;
};
