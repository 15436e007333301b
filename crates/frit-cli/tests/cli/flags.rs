//! Scripts depend on the commands and their flags, so a change to them must be meant.

use crate::shell::Shell;

/// The usage of `command`, its arguments and flags with their defaults and choices, then the same of its subcommands.
fn outline(shell: &Shell, command: &str, lines: &mut Vec<String>) {
    let help = shell.frit(&format!("{command} -h")).succeeds().stdout.replace("frit.exe", "frit");
    let (mut heading, mut subcommands) = ("", Vec::new());
    for line in help.lines() {
        let name = line.trim().split("  ").next().unwrap();
        match line.strip_prefix("Usage: ") {
            Some(usage) => lines.push(usage.to_owned()),
            None if !line.starts_with(' ') => heading = line,
            None if heading == "Commands:" => subcommands.extend(Some(name).filter(|&name| name != "help")),
            None if name.starts_with(['-', '<', '[']) => lines.push(format!("    {name}")),
            None => {}
        }
        // These follow a flag on its own line, or on the next if the flags are long.
        if let Some(facts) = [" [default:", " [possible values:"].iter().filter_map(|fact| line.find(fact)).min() {
            lines.last_mut().unwrap().push_str(&line[facts..]);
        }
    }
    subcommands.iter().for_each(|name| outline(shell, &format!("{command} {name}"), lines));
}

/// `UPDATE_EXPECT=1` accepts a change.
#[test]
fn the_flags_are_those_that_were_released() {
    let mut lines = Vec::new();
    outline(&Shell::new(), "", &mut lines);
    expect_test::expect_file!["../../../../tests/api/command-line.txt"].assert_eq(&(lines.join("\n") + "\n"));
}
