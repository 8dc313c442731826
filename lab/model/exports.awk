# From the symbols of the real libibverbs, as `nm -D` lists them, this writes a version script and, for each symbol, a
# weak definition that ends the program. So whatever links to the real library loads, and nothing is faked in silence.
BEGIN {
    print "_Noreturn void die(const char *format, ...);" >stubs
    # Newer than Debian's, and needed by UCX.
    version_of["ibv_query_port_speed"] = "IBVERBS_1.16"
}
split($3, parts, "@@") == 2 {
    version_of[parts[1]] = parts[2]
    # A provider that a program links to announces itself as it loads, and logs that a device is not its own.
    body = parts[1] ~ /^verbs_register_driver|^__verbs_log$/ ? "" : "die(\"%s is not modelled\", __func__);"
    print "__attribute__((weak)) void " parts[1] "(void) {" body "}" >stubs
}
END {
    for (name in version_of) members[version_of[name]] = members[version_of[name]] " " name ";"
    for (version in members) print version " { global:" members[version] (hidden++ ? "" : " local: *;") " };"
}
