#include "fulmen/settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "base/names.h"
#include "base/quantities.h"
#include "checkpoint/json.h"
#include "settings/declarations.h"

namespace fulmen {
namespace {

constexpr std::array<std::string_view, 2> kGroups = {"attention_config", "speculative_config"};

bool is_unset(std::string_view text) {
  const std::string word = lower_case(text);
  return word == "auto" || word == "null" || word == "none";
}

void parse(std::string_view /*name*/, std::string_view text, std::string* value) { *value = text; }
void parse(std::string_view name, std::string_view text, int64_t* value) { *value = parse_count(name, text); }
void parse(std::string_view name, std::string_view text, double* value) { *value = parse_number(name, text); }

void parse(std::string_view name, std::string_view text, bool* value) {
  constexpr Names<bool, 8> kFlags = {{{{"true", true},
                                       {"false", false},
                                       {"1", true},
                                       {"0", false},
                                       {"yes", true},
                                       {"no", false},
                                       {"on", true},
                                       {"off", false}}}};
  *value = kFlags.parse(concat("value of ", name), text);
}

void parse(std::string_view name, std::string_view text, ByteSize size) {
  *size.value = is_unset(text) ? std::nullopt : std::optional(parse_bytes(name, text));
}

template <class Value>
void parse(std::string_view name, std::string_view text, std::optional<Value>* value) {
  Value parsed = {};
  if (!is_unset(text)) parse(name, text, &parsed);
  *value = is_unset(text) ? std::nullopt : std::optional(parsed);
}

std::string json_of(const std::string* value) { return quote_json(*value); }
std::string json_of(const int64_t* value) { return std::to_string(*value); }
std::string json_of(const double* value) {
  std::array<char, 32> text = {};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), *value).ptr};
}
std::string json_of(const bool* value) { return *value ? "true" : "false"; }

template <class Value>
std::string json_of(const std::optional<Value>* value) {
  return *value ? json_of(&**value) : "null";
}

std::string json_of(ByteSize size) { return json_of(size.value); }

/// vLLM reads a dotted value as JSON, so it may come in quotes.
std::string_view unquoted(std::string_view text) {
  text = trimmed(text);
  return text.size() >= 2 && text.front() == '"' && text.back() == '"' ? text.substr(1, text.size() - 2) : text;
}

/// A switch's name with "no_" put before it, or taken off, sets it the other way.
std::string opposite_of(std::string_view name) {
  return name.starts_with("no_") ? std::string(name.substr(3)) : concat("no_", name);
}

std::vector<std::string> opposites_of(const Setting& setting) {
  if (!std::holds_alternative<bool*>(setting.field)) return {};
  std::vector<std::string> names = {opposite_of(setting.name)};
  for (const std::string_view alias : setting.aliases) names.push_back(opposite_of(alias));
  return names;
}

/// Sets values from one source, and remembers them to notice a repeat.
class Source {
 public:
  explicit Source(std::vector<Setting> settings) : settings_(std::move(settings)) {}

  std::vector<std::string> apply(std::span<const Assignment> assignments) && {
    for (const Assignment& assignment : assignments) {
      if (const std::string name = spelling(assignment.name); std::ranges::count(kGroups, name) == 0) {
        assign(assignment);
      } else if (assignment.value) {
        assign_group(name, *assignment.value);
      }
    }
    return std::move(warnings_);
  }

 private:
  static std::string spelling(std::string_view name) {
    std::string result = lower_case(name);
    std::replace(result.begin(), result.end(), '-', '_');
    return result;
  }

  /// The setting, and whether the name is its opposite.
  [[nodiscard]] std::pair<const Setting*, bool> find(std::string_view given) const {
    const std::string name = spelling(given);
    std::vector<std::string> names(kGroups.begin(), kGroups.end());
    for (const Setting& setting : settings_) {
      const std::vector<std::string> opposites = opposites_of(setting);
      if (setting.name == name || std::ranges::count(setting.aliases, name) > 0) return {&setting, false};
      if (std::ranges::count(opposites, name) > 0) return {&setting, true};
      if (setting.name.ends_with("." + name))
        fail("unknown setting '", given, "' (did you mean '", setting.name, "'?)");
      names.emplace_back(setting.name);
      names.insert(names.end(), setting.aliases.begin(), setting.aliases.end());
      names.insert(names.end(), opposites.begin(), opposites.end());
    }
    fail_unknown_name("setting", given, std::vector<std::string_view>(names.begin(), names.end()));
  }

  void assign(const Assignment& assignment) {
    const auto [found, is_opposite] = find(assignment.name);
    const Setting& setting = *found;
    if (!assignment.value) return;
    std::string_view text = unquoted(*assignment.value);
    if (is_opposite) {
      bool value = false;
      parse(spelling(assignment.name), text, &value);
      text = value ? "false" : "true";
    }
    std::visit([&](auto field) { parse(setting.name, text, field); }, setting.field);
    const auto [earlier, is_first] = given_.try_emplace(setting.name, text);
    if (is_first) return;
    warnings_.push_back(
        concat(setting.name, " is given more than once: '", text, "' replaces '", earlier->second, "'"));
    earlier->second = text;
  }

  void assign_group(const std::string& group, const std::string& json) {
    for (const auto& [key, value] : Json::parse(json, group).members()) {
      const std::string name = concat(group, ".", key);
      assign({name, value.present() ? std::optional(value.as_text()) : std::nullopt});
      // The parser keeps only the last of equal keys.
      if (const std::string quoted = concat('"', key, '"'); json.find(quoted) != json.rfind(quoted)) {
        warnings_.push_back(concat(name, " is given more than once: the last, '", value.as_text(), "', is used"));
      }
    }
  }

  std::vector<Setting> settings_;
  std::map<std::string_view, std::string> given_;
  std::vector<std::string> warnings_;
};

template <class Settings>
std::vector<SettingInfo> describe() {
  Settings defaults;
  std::vector<SettingInfo> result;
  for (const Setting& setting : declare(defaults)) {
    result.push_back({setting.name, setting.help, std::holds_alternative<bool*>(setting.field), setting.aliases,
                      opposites_of(setting)});
  }
  return result;
}

}  // namespace

std::vector<std::string> EngineSettings::apply(std::span<const Assignment> assignments) {
  return Source(declare(*this)).apply(assignments);
}

std::vector<std::string> PlanSettings::apply(std::span<const Assignment> assignments) {
  std::vector<Setting> settings = declare(engine);
  for (Setting& setting : declare(deployment)) settings.push_back(std::move(setting));
  return Source(std::move(settings)).apply(assignments);
}

void EngineSettings::set(std::string_view name, std::string_view value) {
  apply(std::array{Assignment{std::string(name), std::string(value)}});
}

void PlanSettings::set(std::string_view name, std::string_view value) {
  apply(std::array{Assignment{std::string(name), std::string(value)}});
}

std::string EngineSettings::to_json() const {
  EngineSettings copy = *this;
  std::string text;
  for (const Setting& setting : declare(copy)) {
    const std::string value = std::visit([](auto field) { return json_of(field); }, setting.field);
    text += concat(text.empty() ? "{" : ", ", '"', setting.name, "\": ", value);
  }
  return text + "}";
}

std::vector<SettingInfo> describe_settings() { return describe<EngineSettings>(); }
std::vector<SettingInfo> describe_deployment_settings() { return describe<Deployment>(); }

}  // namespace fulmen
