#pragma once

// The version of these headers.
#define SKIPTILE_VERSION_MAJOR 0
#define SKIPTILE_VERSION_MINOR 1
#define SKIPTILE_VERSION_PATCH 0

namespace skiptile {

// The version of the library that is linked, such as "0.1.0".
const char* version();

}  // namespace skiptile
