use frit_ir::{DType, Limits};

use super::Matrix;

/// `kind` is the banner's last three words, and `|` in `body` ends a line.
fn file(kind: &str, body: &str) -> String {
    format!("%%MatrixMarket matrix {kind}\n{}\n", body.replace('|', "\n"))
}

fn dense(bytes: &[u8]) -> Vec<f32> {
    Matrix::parse(bytes).unwrap().to_dense(DType::F32, &Limits::default()).unwrap().values().unwrap().to_vec()
}

#[test]
fn every_format_field_and_symmetry_is_read() {
    let cases: [(&str, &str, &[f32]); 10] = [
        ("coordinate real general", "2 3 3|2 3 1.5|1 1 -2e1|2 3 .25", &[-20.0, 0.0, 0.0, 0.0, 0.0, 1.75]),
        ("coordinate integer symmetric", "2 2 2|2 1 7|2 2 3", &[0.0, 7.0, 7.0, 3.0]),
        ("coordinate pattern symmetric", "2 2 2|1 2|1 1", &[1.0, 1.0, 1.0, 0.0]),
        ("coordinate real skew-symmetric", "2 2 1|2 1 4", &[0.0, -4.0, 4.0, 0.0]),
        ("coordinate real general", "1 2 0", &[0.0, 0.0]),
        ("array real general", "2 3|1|2|3|4|5|6", &[1.0, 3.0, 5.0, 2.0, 4.0, 6.0]),
        ("array integer symmetric", "2 2|1|2|3", &[1.0, 2.0, 2.0, 3.0]),
        ("array real skew-symmetric", "3 3|1|2|3", &[0.0, -1.0, -2.0, 1.0, 0.0, -3.0, 2.0, 3.0, 0.0]),
        ("array double general", "1 2|1.5D+01 +2", &[15.0, 2.0]),
        ("array real general", "0 4", &[]),
    ];
    for (kind, body, expected) in cases {
        assert_eq!(dense(file(kind, body).as_bytes()), expected, "{kind}: {body}");
    }
}

#[test]
fn spelling_and_encoding_do_not_matter() {
    let plain = file("coordinate real general", "% a comment|2 2 2|1 2 0.5|2 1 3");
    let wide: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        plain.to_uppercase().into_bytes(),
        plain.replace('\n', "\r\n").into_bytes(),
        plain.replace('\n', "\r").into_bytes(),
        plain.replace('\n', " \n\n% more\n  ").replace(' ', "\t ").into_bytes(),
        plain.replace("0.5", "5E-1 % half").replace("2 1 3", "2.0 1.0e+00 3.").trim_end().into(),
        format!("\u{feff}\n{}", &plain[1..]).into_bytes(),
        [plain.as_bytes(), b"% Latin-1: \xe9\n"].concat(),
        wide,
    ];
    for bytes in variants {
        assert_eq!(dense(&bytes), [0.0, 0.5, 3.0, 0.0], "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn an_edge_list_has_the_columns_first_and_keeps_repeats() {
    let matrix = Matrix::parse(file("coordinate pattern symmetric", "3 3 3|3 1|2 2|3 1").as_bytes()).unwrap();
    assert_eq!(*matrix.edge_list().unwrap().values::<i64>().unwrap(), [0, 1, 0, 2, 2, 2, 1, 2, 0, 0]);
}

#[test]
fn integers_stay_exact_and_what_does_not_fit_is_refused() {
    let matrix = Matrix::parse(file("array integer general", "1 1|9007199254740993").as_bytes()).unwrap();
    assert_eq!(*matrix.values(DType::I64).unwrap().values::<i64>().unwrap(), [(1 << 53) + 1]);
    assert!(matrix.values(DType::I32).unwrap_err().to_string().contains("row 1, column 1"));
    let huge = Matrix::parse(file("coordinate real general", "4000000000 4000000000 1|1 1 0.5").as_bytes()).unwrap();
    assert!(huge.to_dense(DType::F32, &Limits::default()).is_err() && huge.values(DType::I64).is_err());
}

#[test]
fn a_broken_file_is_an_error_that_names_its_cause() {
    let general = "coordinate real general";
    let cases = [
        (String::new(), "no banner"),
        ("2 2 1\n1 1 1\n".into(), "not a Matrix Market file"),
        (file("coordinate complex general", "1 1 0"), "complex"),
        (file("coordinate real", "1 1 0"), "the symmetry is"),
        (file("array pattern general", "1 1"), "can't be a pattern"),
        (file(general, ""), "before the line that gives its sizes"),
        (file(general, "2 2"), "line 2: this line must give"),
        (file(general, "2 -2 0"), "\"-2\" can't be a size"),
        (file(general, "2 2 1|0 1 1"), "line 3: row 0 is out of range: rows count from 1 to 2"),
        (file(general, "2 2 1|1 3 1"), "column 3 is out of range"),
        (file(general, "2 2 1|1 1"), "this has 2 parts"),
        (file(general, "2 2 1|1 1 1,5"), "\"1,5\" is not a number"),
        (file(general, "2 2 9000000000000000000|1 1 1"), "ends after 1 of its 9000000000000000000"),
        (file(general, "2 2 1|1 1 1|2 2 1"), "line 4: there are more entries"),
        (file("coordinate integer general", "1 1 1|1 1 0.5"), "not an integer"),
        (file("coordinate real symmetric", "2 3 0"), "2 by 3"),
        (file("coordinate real skew-symmetric", "2 2 1|1 1 1"), "diagonal"),
        (file("array real general", "2 1|1"), "ends after 1 of its 2"),
    ];
    for (text, cause) in cases {
        let message = Matrix::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(cause), "{text:?} gave {message:?}");
    }
}
