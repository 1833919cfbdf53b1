#include "core/fault.h"

#include <string_view>

#include "skiptile/error.h"

namespace skiptile {

void throw_fault(const FaultRecord& record) {
  if (record.claim != FaultRecord::kClaimed) {
    throw Error(Error::Kind::kValue, "check: the fault buffer was not zeroed before its first use");
  }
  std::string message = std::string(record.operation) + ": ";
  std::string_view rest = record.format;
  for (const int64_t number : record.numbers) {
    const size_t mark = rest.find("{}");
    if (mark == std::string_view::npos) break;
    message.append(rest.substr(0, mark)).append(std::to_string(number));
    rest.remove_prefix(mark + 2);
  }
  throw Error(Error::Kind::kValue, message.append(rest));
}

}  // namespace skiptile
