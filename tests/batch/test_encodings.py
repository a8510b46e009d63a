"""Text in the code pages that spreadsheets save in."""

import re

import pytest

from tokenmill.cli.batch import text_files

WRITTEN = [
    (
        "cp1250",
        [
            "Zamówienie zostało złożone.",
            "Dziękujemy za cierpliwość i życzymy państwu wspaniałego dnia. Do usłyszenia wkrótce.",
        ],
    ),
    (
        "cp1250",
        ["Vaše objednávka byla přijata.", "Děkujeme za trpělivost a přejeme vám krásný den."],
    ),
    ("cp1251", ["Ваш заказ принят.", "Спасибо за терпение."]),
    ("cp1252", ["Votre commande a été reçue.", "Merci d’avoir patienté."]),
    ("cp1252", ["Ihre Bestellung wird geprüft.", "Schöne Grüße aus Köln."]),
    ("cp1252", ["It’s on its way.", "The café is closed."]),
    ("cp1253", ["Η παραγγελία σας ελήφθη.", "Ευχαριστούμε για την υπομονή."]),
    ("cp1254", ["Siparişiniz alındı ve hazırlanıyor.", "Sabrınız için teşekkür ederiz."]),
    ("cp1255", ["ההזמנה שלך התקבלה.", "תודה על הסבלנות."]),
    ("cp1256", ["تم استلام طلبك.", "شكرا على صبرك."]),
    ("cp932", ["ご注文を承りました。", "お待ちいただきありがとうございます。"]),
    ("cp949", ["주문이 접수되었습니다.", "기다려 주셔서 감사합니다."]),
    ("gbk", ["我们已经收到您的订单。", "感谢您的耐心等待。"]),
    (
        "mac-roman",
        [
            "Ihre Bestellung wird geprüft.",
            "Schöne Grüße aus Köln für Jürgen. Größere Änderungen wären später möglich.",
        ],
    ),
]


def table(texts):
    return "id,text\r\n" + "".join(f"{n},{text}\r\n" for n, text in enumerate(texts))


@pytest.mark.parametrize(("encoding", "texts"), WRITTEN)
def test_a_code_page_is_told_however_late_its_letters_come(read, encoding, texts):
    for rows in (texts, texts * 300, ["The shop is closed today. " * 40] * 1100 + texts):
        assert read("a.csv", table(rows).encode(encoding)) == rows


@pytest.mark.parametrize(
    "text", ["Le café est prêt. La città è bella", "naïve", "It costs £5", "5 €", "Größe"]
)
@pytest.mark.parametrize("rows", [1, 50])
def test_a_few_letters_are_taken_for_windows_1252(read, text, rows):
    assert read("a.csv", table([text] * rows).encode("cp1252")) == [text] * rows


@pytest.mark.parametrize(
    ("data", "encoding", "first"),
    [
        (table(["Да"]).encode("cp1251"), "cp1251", "Да"),
        (
            table(["Déjà reçu."] * 5).encode() + "9,Fermé\r\n".encode("cp1252"),
            "utf-8",
            "Déjà reçu.",
        ),
    ],
)
def test_a_guess_is_said_to_be_one_and_can_be_overruled(read, caplog, data, encoding, first):
    assert read("a.csv", data, encoding=encoding)[0] == first
    assert not caplog.text
    read("a.csv", data)
    assert re.search("a.csv is not all in UTF-8, .* guessed to be .* --encoding", caplog.text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_sample_may_end_within_a_character(read, monkeypatch, encoding):
    lines = ["Die Straße nach Köln ist gesperrt, schöne Grüße 😀" * 9] * 4
    monkeypatch.setattr(text_files, "SAMPLE_LINES", 1)
    for size in range(400, 460):
        monkeypatch.setattr(text_files, "SAMPLE_WIDTH", size)
        assert read("a.txt", "\n".join(lines).encode(encoding)) == lines
