//! How much memory the process may use.

/// The least of the machine's memory, the cgroup's limit and the cap on address space, where the system tells them.
pub fn machine_memory() -> Option<usize> {
    let number = |path: &str, label: &str| -> Option<usize> {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
    };
    let cgroup = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own_group = cgroup.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let groups = std::path::Path::new(own_group).ancestors();
    let group_limits = groups.map(|group| number(&format!("/sys/fs/cgroup{}/memory.max", group.display()), ""));
    let others = [
        number("/proc/meminfo", "MemTotal:").and_then(|kibibytes| kibibytes.checked_mul(1024)),
        number("/sys/fs/cgroup/memory/memory.limit_in_bytes", ""),
        number("/proc/self/limits", "Max address space"),
    ];
    group_limits.chain(others).flatten().min()
}
