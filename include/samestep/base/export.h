// Defines the attribute that makes a name visible outside the shared library.
#pragma once

/// Marks what the shared library exports. Everything else is hidden.
#define SAMESTEP_API __attribute__((visibility("default")))
