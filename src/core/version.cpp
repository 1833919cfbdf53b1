#include "skiptile/version.h"

#define SKIPTILE_JOIN(major, minor, patch) #major "." #minor "." #patch
#define SKIPTILE_TEXT(major, minor, patch) SKIPTILE_JOIN(major, minor, patch)

namespace skiptile {

const char* version() {
  return SKIPTILE_TEXT(SKIPTILE_VERSION_MAJOR, SKIPTILE_VERSION_MINOR, SKIPTILE_VERSION_PATCH);
}

}  // namespace skiptile
